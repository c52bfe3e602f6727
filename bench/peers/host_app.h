// The application's side of a benchmark on host memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "cases.h"

struct Bf16 {
    uint16_t bits;

    // Rounds to the nearest, and ties to even.
    Bf16(float value) {
        uint32_t wide = std::bit_cast<uint32_t>(value);
        bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Calls `act` with a number of the element's type, and an integer that is as wide.
template <typename Act> void with_types(Element element, Act act) {
    switch (element) {
    case Element::F32: return act(float(), uint32_t());
    case Element::F64: return act(double(), uint64_t());
    case Element::BF16: return act(Bf16(0), uint16_t());
    case Element::I32: return act(uint32_t(), uint32_t());
    }
}

struct HostApp {
    std::vector<std::vector<char>> arrays;
    uint64_t differences = 0;

    // Each starts 16 bytes into a page, as in crates/rankwire-cli/src/bench/store.rs.
    void* allocate(size_t bytes) {
        char* room = arrays.emplace_back(bytes + 4096, -1).data();
        return room + (16 - uintptr_t(room)) % 4096;
    }
    void release() { arrays.clear(); }
    void synchronize() {}
    bool wrong() { return std::exchange(differences, 0) != 0; }
    void copy(void* target, const void* source, size_t bytes) { memcpy(target, source, bytes); }
    void upload(void* target, const void* source, size_t bytes) { copy(target, source, bytes); }

    void mark(const Marks m, bool checks) {
        bool found = false;
        if (checks) for (size_t i = 0; i < m.count; i++) found |= m.array[m.indices[i]] != m.labels[i] + m.base;
        else for (size_t i = 0; i < m.count; i++) m.array[m.indices[i]] = m.labels[i] + m.base;
        differences |= found;
    }

    static void add(Element element, void* __restrict target, const void* source, size_t count) {
        with_types(element, [=]<typename T>(T, auto) {
            for (size_t i = 0; i < count; i++) ((T*)target)[i] = ((T*)target)[i] + ((const T*)source)[i];
        });
    }

    void fill(const Pattern p) {
        with_types(p.element, [&]<typename T, typename Word>(T, Word) {
            Word* data = (Word*)p.data;
            if (p.ripple == 0) std::fill_n(data, p.count, std::bit_cast<Word>(T(p.value)));
            else for (size_t i = 0; i < p.count; i++) data[i] = std::bit_cast<Word>(T(rippled(p, i)));
        });
    }

    void check(const Pattern p) {
        with_types(p.element, [&]<typename T, typename Word>(T, Word found) {
            const Word *data = (Word*)p.data, flat = std::bit_cast<Word>(T(p.value));
            if (p.ripple == 0) for (size_t i = 0; i < p.count; i++) found |= data[i] ^ flat;
            else for (size_t i = 0; i < p.count; i++) found |= data[i] ^ std::bit_cast<Word>(T(rippled(p, i)));
            differences |= found;
        });
    }

    static float rippled(const Pattern& p, size_t i) { return p.value + p.ripple * ((p.phase + i) % p.period); }
};
