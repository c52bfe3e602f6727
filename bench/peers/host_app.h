// The application's side of a benchmark on host memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

// As in crates/rankwire-cli/src/bench/app.rs.
struct Pattern {
    float* data;
    size_t count;
    unsigned* wrong;
    float value, ripple;
    size_t phase;

    float at(size_t i) const { return value + ripple * ((phase + i) % 251); }
};

struct Marks {
    double* array;
    const unsigned* indices;
    const double* labels;
    size_t count;
    unsigned* wrong;
    double base;
};

struct HostApp {
    std::vector<std::vector<float>> arrays;
    uint32_t differences = 0;

    float* allocate(size_t count) { return arrays.emplace_back(count, -1.0f).data(); }
    void release() { arrays.clear(); }
    void synchronize() {}
    bool wrong() { return std::exchange(differences, 0) != 0; }
    void copy(float* target, const float* source, size_t count) { memcpy(target, source, count * sizeof(float)); }

    void upload(void* target, const void* source, size_t bytes) { memcpy(target, source, bytes); }

    void mark(const Marks m, bool checks) {
        bool found = false;
        if (checks) for (size_t i = 0; i < m.count; i++) found |= m.array[m.indices[i]] != m.labels[i] + m.base;
        else for (size_t i = 0; i < m.count; i++) m.array[m.indices[i]] = m.labels[i] + m.base;
        differences |= found;
    }

    void add(float* __restrict target, const float* source, size_t count) {
        for (size_t i = 0; i < count; i++) target[i] += source[i];
    }

    void fill(const Pattern p) {
        if (p.ripple == 0) std::fill_n(p.data, p.count, p.value);
        else for (size_t i = 0; i < p.count; i++) p.data[i] = p.at(i);
    }

    void check(const Pattern p) {
        uint32_t found = 0;
        if (p.ripple == 0) for (size_t i = 0; i < p.count; i++) found |= bits(p.data[i]) ^ bits(p.value);
        else for (size_t i = 0; i < p.count; i++) found |= p.data[i] != p.at(i);
        differences |= found;
    }

    static uint32_t bits(float value) { return __builtin_bit_cast(uint32_t, value); }
};
