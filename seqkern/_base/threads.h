/* The operating system's threads, for a build without OpenMP. */
#pragma once
#include "seqkern/_base/platform.h"

/* Each thread gets Linux's default stack, as OpenMP's do. macOS and Windows would give far less. */
#define STACK_BYTES (8 << 20)

/* A Bell is a lock, and a condition to wait on. */
#ifdef _WIN32
typedef struct { SRWLOCK lock; CONDITION_VARIABLE changed; } Bell;
#define make_bell(b) (InitializeSRWLock(&(b)->lock), InitializeConditionVariable(&(b)->changed))
#define lock_bell(b) AcquireSRWLockExclusive(&(b)->lock)
#define unlock_bell(b) ReleaseSRWLockExclusive(&(b)->lock)
#define wait_for_bell(b) SleepConditionVariableSRW(&(b)->changed, &(b)->lock, INFINITE, 0)
#define ring_bell(b) WakeAllConditionVariable(&(b)->changed)

/* `run` never returns, so its type of result does not matter. */
static inline int start_thread(void *(*run)(void *), void *argument) {
    HANDLE thread = CreateThread(NULL, STACK_BYTES, (LPTHREAD_START_ROUTINE)(void (*)(void))run,
                                 argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return thread && CloseHandle(thread);
}
#else
#include <pthread.h>
typedef struct { pthread_mutex_t lock; pthread_cond_t changed; } Bell;
#define make_bell(b) (pthread_mutex_init(&(b)->lock, NULL), pthread_cond_init(&(b)->changed, NULL))
#define lock_bell(b) pthread_mutex_lock(&(b)->lock)
#define unlock_bell(b) pthread_mutex_unlock(&(b)->lock)
#define wait_for_bell(b) pthread_cond_wait(&(b)->changed, &(b)->lock)
#define ring_bell(b) pthread_cond_broadcast(&(b)->changed)

static inline int start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, STACK_BYTES);
    pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
    int error = pthread_create(&thread, &options, run, argument);
    pthread_attr_destroy(&options);
    return !error;
}
#endif

/* Count the cores that this process may use. Only Linux is quick to say; others are asked once. */
#if defined(__linux__)
static inline int count_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT(&allowed);
}
#else
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
static inline int count_cores(void) {
    static int64_t known;
    int count = (int)shared_read(&known);
    if (count) return count;
#if defined(_WIN32)
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    if (allowed == all) count = (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    else for (; allowed; allowed >>= 1) count += allowed & 1;
#elif defined(__APPLE__) /* A team would wait for its slowest, so the efficiency cores stay out. */
    size_t size = sizeof count;
    if (sysctlbyname("hw.perflevel0.logicalcpu", &count, &size, NULL, 0))
        count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#else
    count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#endif
    count = count < 1 ? 1 : count;
    shared_write(&known, count);
    return count;
}
#endif
