/* What differs between compilers, CPUs and operating systems. */
#pragma once
#include <stdint.h>

/* GCC or Clang. clang-cl has their extensions too, though it does not define __GNUC__. */
#if defined(__GNUC__) || defined(__clang__)
#define GNU_EXTENSIONS
#endif

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#define yield_cpu() SwitchToThread()
#define sleep_briefly() Sleep(1)
#define process_id() GetCurrentProcessId()
static inline double seconds_now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / per_second.QuadPart;
}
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

#ifdef GNU_EXTENSIONS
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

/* Only Windows needs seqkern to keep scratch memory: other heaps keep freed pages themselves, and
   near the thread that used them. SEQKERN_KEEP_SCRATCH is for testing that on Linux. */
#if defined(_WIN32) || defined(SEQKERN_KEEP_SCRATCH)
#define KEEPS_SCRATCH 1
#else
#define KEEPS_SCRATCH 0
#endif

/* Ask the CPU for its features. __builtin_cpu_supports would need a runtime library that some tool
   chains lack or fake. */
#if defined(__x86_64__) && defined(GNU_EXTENSIONS)
enum { IN_EAX, IN_EBX, IN_ECX, IN_EDX };
static inline uint32_t cpuid_word(uint32_t leaf, uint32_t part, int place) {
    uint32_t r[4];
    __asm__("cpuid" : "=a"(r[0]), "=b"(r[1]), "=c"(r[2]), "=d"(r[3]) : "a"(leaf), "c"(part));
    return r[place];
}
#define CPU_BIT(leaf, part, place, bit) \
    (cpuid_word(0, 0, IN_EAX) >= (leaf) && cpuid_word(leaf, part, place) >> (bit) & 1)

/* True if the operating system saves all these registers (bits of XCR0) on a thread switch. */
static inline int system_saves(uint32_t registers) {
    uint32_t low = 0, high;
    if (CPU_BIT(1, 0, IN_ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
}
#define cpu_has_avx2() /* and FMA */ \
    (system_saves(0x06) && CPU_BIT(7, 0, IN_EBX, 5) && CPU_BIT(1, 0, IN_ECX, 12))
#define cpu_has_avx512() /* F, BW and VL */ \
    (system_saves(0xe6) && CPU_BIT(7, 0, IN_EBX, 16) && CPU_BIT(7, 0, IN_EBX, 30) && \
     CPU_BIT(7, 0, IN_EBX, 31))
#define cpu_has_avx512_vnni() CPU_BIT(7, 0, IN_ECX, 11)
#define cpu_has_avx_vnni() CPU_BIT(7, 1, IN_EAX, 4)
#else
#define cpu_has_avx512_vnni() 0
#define cpu_has_avx_vnni() 0
#define cpu_has_avx2() 0
#define cpu_has_avx512() 0
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
/* Bit 20 is HWCAP_ASIMDDP, a name that some C libraries lack. */
#define cpu_has_arm_dot() (getauxval(AT_HWCAP) >> 20 & 1)
#elif defined(__aarch64__) && defined(__APPLE__)
#define cpu_has_arm_dot() 1
#elif defined(__aarch64__) && defined(_WIN32)
#define cpu_has_arm_dot() IsProcessorFeaturePresent(43) /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */
#else
#define cpu_has_arm_dot() 0
#endif

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#define spin_pause() _mm_pause()
#define get_float_mode() _mm_getcsr()
#define set_float_mode(mode) _mm_setcsr((unsigned)(mode))
#define FLUSH_SUBNORMALS 0x8040 /* flush-to-zero and denormals-are-zero */
#define FLUSH_TINY_RESULTS 0x8000 /* flush-to-zero alone */
#elif defined(__aarch64__)
/* Not yield, which takes no time on most cores. Spin counts assume about the time of x86's pause. */
#define spin_pause() __asm__ volatile("isb")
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
