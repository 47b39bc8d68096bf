// Running calls of kernels on one team of threads. library.py writes the calls.

#include "team.h"

int run_calls(const Word *words, int64_t count) {
#pragma omp parallel
    for (const Word *call = words; call < words + count; call += 2 + call[0].integer) {
        if (call > words) {
            WAIT_FOR_TEAM;
        }
        call[1].entry(call + 2);
    }
    return 0;
}
