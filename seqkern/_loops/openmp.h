/* OpenMP, or what a serial build does in its place. */
#pragma once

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
/* Looked up at run time: another package may have loaded a runtime older than OpenMP 5. */
static inline int release_openmp_pool(void) {
    int (*pause)(int) = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    if (pause) pause(1 /* omp_pause_soft */);
    return pause != NULL;
}
#else
#define release_openmp_pool() 1
#endif
