// How threads share a kernel.
//
// A kernel starts no threads. Every thread of a team calls it, and writes shared memory only inside these loops. So the
// team can go through a whole step's kernels without breaking up.

#pragma once

#include <stdint.h>

// Each thread takes an equal run of the tasks.
#define EACH(task, count) _Pragma("omp for schedule(static) nowait") for (int64_t task = 0; task < (count); task++)
#define EACH_ROW EACH(row, rows)

// A thread takes the next task whenever it is free.
#define EACH_UNEVEN(task, count) \
    _Pragma("omp for schedule(dynamic) nowait") for (int64_t task = 0; task < (count); task++)

// It must stand between a loop and whatever reads that loop's results. One follows every kernel.
#define WAIT_FOR_TEAM _Pragma("omp barrier")

// A call is a run of words: the number of its arguments, the kernel's entry, and the arguments.
typedef union Word {
    void (*entry)(const union Word *arguments);
    void *pointer;
    int64_t integer;
    double real;
} Word;
