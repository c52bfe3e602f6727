// The cells that a peer is to time: those that `rankwire bench` has.
#pragma once

#include <fstream>
#include <string>
#include <vector>

#include "../../crates/rankwire-cli/src/bench/pattern.h"

struct Case {
    std::string operation, element_name;
    // The bytes of the longest block, or a halo's edge.
    size_t size;
    std::string mode;
    // As `rankwire bench` takes them.
    size_t offset, skew;

    bool is_halo() const { return operation.starts_with("halo"); }

    Element element() const {
        return element_name == "f64" ? Element::F64 : element_name == "bf16" ? Element::BF16 : element_name == "i32" ? Element::I32 : Element::F32;
    }
};

inline size_t size_of(Element element) { return element == Element::F64 ? 8 : element == Element::BF16 ? 2 : 4; }

// Each line of the file has the fields of a case, as in "all-reduce f32 1024 in-use 0 1".
inline std::vector<Case> read_cases(const char* path) {
    std::vector<Case> cases;
    std::ifstream file(path);
    for (Case next; file >> next.operation >> next.element_name >> next.size >> next.mode >> next.offset >> next.skew;) cases.push_back(next);
    return cases;
}
