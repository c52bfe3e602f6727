// What the application writes and checks, for app.cu and bench/peers. This matches pattern.rs and app.rs.
#pragma once

enum class Element : unsigned { F32, F64, BF16, I32 };

// Element i stands for value + ripple * ((phase + i) % period), an integer that its type holds exactly.
struct Pattern {
    void* data;
    unsigned long long count;
    unsigned* wrong;
    float value, ripple;
    unsigned long long phase;
    unsigned period;
    Element element;
};

// Some elements of a halo's array, each of which stands for its label plus the base.
struct Marks {
    double* array;
    const unsigned* indices;
    const double* labels;
    unsigned long long count;
    unsigned* wrong;
    double base;
};
