/* What needs CUDA's own syntax, and the types that NVRTC has no header for. The tests' shim replaces only this file. */
#pragma once

typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

template <typename Shared> __device__ inline Shared &shared_memory() {
    __shared__ Shared shared;
    return shared;
}

/* As many as the launch has asked for. */
__device__ inline uint32_t *shared_words() {
    extern __shared__ uint32_t words[];
    return words;
}
