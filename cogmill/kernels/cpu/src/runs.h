// Consecutive rows that go through a matrix together.

#pragma once

#include "vectors.h"

enum { LONGEST_RUN = 64 };  // experts.py knows it too

typedef struct {
    int32_t expert, first, rows;
} Run;

typedef struct {
    int32_t count;
    Run each[];
} Runs;

// The nth of the fewest runs that hold `rows` rows from `first`.
INLINE Run even_run(int32_t expert, int64_t first, int64_t rows, int64_t n) {
    const int64_t count = whole(rows, LONGEST_RUN), before = rows * n / count;
    return (Run){expert, first + before, rows * (n + 1) / count - before};
}
