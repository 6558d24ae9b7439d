// Runs a grid on the calling thread.
#pragma once

#include "context.h"
#include "kernel.h"

namespace sim {

constexpr unsigned MAX_BLOCK_THREADS = 1024;
constexpr size_t MAX_PARAMETER_SIZE = 32764;

struct Launch {
    const Kernel* kernel;
    const Context* context;
    uint3 grid_size, block_size;
    std::vector<char> parameter;
};

// Throws the kernel's fault, if it has one.
void run_grid(const Launch& launch);

}  // namespace sim
