/* What differs between compilers, CPUs and operating systems. */
#pragma once
#include <stdint.h>

#ifdef _WIN32
#include <windows.h>
#define yield_cpu() SwitchToThread()
#define sleep_briefly() Sleep(1)
#define seconds_now() (GetTickCount64() * 1e-3)
#define process_id() GetCurrentProcessId()
#else
#include <sched.h>
#include <time.h>
#include <unistd.h>
#define process_id() getpid()
#define yield_cpu() sched_yield()
#define sleep_briefly() nanosleep(&(struct timespec){0, 100000}, NULL)
static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}
#endif

#ifdef __GNUC__
#define prefetch(p) __builtin_prefetch(p, 0, 3)
#define prefetch_far(p) __builtin_prefetch(p, 0, 2)
#define shared_add(p, n) __atomic_fetch_add(p, n, __ATOMIC_ACQ_REL)
#define shared_replace(p, old, n) __sync_bool_compare_and_swap(p, old, n)
#define shared_read(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define shared_write(p, n) __atomic_store_n(p, n, __ATOMIC_RELEASE)
#else
#define prefetch(p) PreFetchCacheLine(PF_TEMPORAL_LEVEL_1, p)
#define prefetch_far(p) PreFetchCacheLine(PF_TEMPORAL_LEVEL_1, p)
#define shared_add(p, n) InterlockedExchangeAdd64(p, n)
#define shared_replace(p, old, n) (InterlockedCompareExchange64(p, n, old) == (old))
#define shared_read(p) ReadAcquire64(p)
#define shared_write(p, n) WriteRelease64(p, n)
#endif

#ifdef __linux__
#include <sys/mman.h>
#define prefer_huge_pages(p, size) madvise((void *)((uintptr_t)(p) & -4096), size, MADV_HUGEPAGE)
#else
#define prefer_huge_pages(p, size) ((void)0)
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define cpu_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define cpu_has_avx512() \
    (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
#define cpu_has_avx512_vnni() __builtin_cpu_supports("avx512vnni")
#include <cpuid.h>
static inline int cpu_has_avx_vnni(void) { /* older compilers have no name for it */
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#else
#define cpu_has_avx512_vnni() 0
#define cpu_has_avx_vnni() 0
#define cpu_has_avx2() 0
#define cpu_has_avx512() 0
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define cpu_has_arm_dot() (getauxval(AT_HWCAP) >> 20 & 1) /* HWCAP_ASIMDDP, new to some C libraries */
#elif defined(__aarch64__) && defined(__APPLE__)
#define cpu_has_arm_dot() 1
#else
#define cpu_has_arm_dot() 0
#endif

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#define spin_pause() _mm_pause()
#define get_float_mode() _mm_getcsr()
#define set_float_mode(mode) _mm_setcsr((unsigned)(mode))
#define FLUSH_SUBNORMALS 0x8040
#define FLUSH_TINY_RESULTS 0x8000
#elif defined(__aarch64__)
#define spin_pause() __asm__ volatile("yield")
#define get_float_mode() ({ uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); mode; })
#define set_float_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)) : "memory")
#define FLUSH_SUBNORMALS (1 << 24)
#define FLUSH_TINY_RESULTS 0 /* Arm's one switch would flush inputs too. */
#else
#define spin_pause() ((void)0)
#define get_float_mode() 0
#define set_float_mode(mode) ((void)(mode))
#define FLUSH_SUBNORMALS 0
#define FLUSH_TINY_RESULTS 0
#endif
