/* OpenMP, or names that let a build without it compile. */
#pragma once

/* cpu_nanoseconds() returns the CPU time that this thread has used. */
#ifdef _WIN32 /* Its thread times move in steps of 16 ms, so count all time as work. */
#include "seqkern/_base/platform.h"
#define cpu_nanoseconds() ((int64_t)(seconds_now() * 1e9))
#else
#include <stdint.h>
#include <time.h>
static inline int64_t cpu_nanoseconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * (int64_t)1000000000 + used.tv_nsec;
}
#endif

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#endif

#if defined(_OPENMP) && !defined(_WIN32)
#include <dlfcn.h>
/* Return the path of the OpenMP runtime in use, which another package may have supplied. */
static inline const char *openmp_library(void) {
    Dl_info library;
    return dladdr((void *)omp_get_max_threads, &library) ? library.dli_fname : "";
}

/* End the idle OpenMP workers, or return 0 if the runtime cannot. The function is looked up at run
   time, since the runtime may be older than OpenMP 5. */
static inline int release_openmp_pool(void) {
    void *library = dlopen(openmp_library(), RTLD_LAZY | RTLD_NOLOAD);
    int (*pause)(int) = library ? (int (*)(int))dlsym(library, "omp_pause_resource_all") : NULL;
    if (pause) pause(1 /* omp_pause_soft */);
    if (library) dlclose(library);
    return pause != NULL;
}
#else
#define release_openmp_pool() 1
#endif

#if defined(_OPENMP) && defined(__linux__)
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
/* Halve `count` until that many stacks fit under the cap on address space. OpenMP ends the process
   if there is no room for a new thread's stack. */
static inline int threads_that_fit(int count) {
    struct rlimit cap;
    pthread_attr_t defaults;
    size_t stack;
    if (count <= 1 || getrlimit(RLIMIT_AS, &cap) || cap.rlim_cur == RLIM_INFINITY) return count;
    pthread_attr_init(&defaults);
    pthread_attr_getstacksize(&defaults, &stack);
    pthread_attr_destroy(&defaults);
    for (; count > 1; count /= 2) {
        /* The caller needs no new stack, so its share covers guard pages and OpenMP's records. */
        void *room = mmap(NULL, count * stack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED) continue;
        munmap(room, count * stack);
        break;
    }
    return count;
}
#else
#define threads_that_fit(count) (count)
#endif
