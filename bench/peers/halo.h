// One rank's halo. This matches crates/rankwire-cli/src/bench/halo.rs.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

// The cells that travel one way. A face of a cube has up to three axes, innermost first.
struct Face {
    int to, from, tag;
    // It goes to the rank itself, so an expert copies it.
    bool local;
    // Where it lies among the packed faces.
    unsigned at, count;
    // Its first cell and its first ghost.
    unsigned source, target;
    unsigned counts[3], strides[3];
};

struct Halo {
    int dimensions;
    unsigned edge;
    bool indexed;
    size_t cells = 1, ghost_count = 0;
    std::vector<Face> faces;
    // The index of each cell that is sent, face by face.
    std::vector<unsigned> sources;
    // What the application writes and checks: indices and their labels.
    std::vector<std::pair<unsigned, double>> sent, ghosts;

    Halo(const std::string& operation, unsigned edge, int rank, int ranks)
        : dimensions(operation == "halo-4d" ? 4 : 3), edge(edge), indexed(operation == "halo-indexed") {
        if (indexed) add_ring(rank, ranks);
        else add_cube(rank, ranks);
        auto label = [](size_t rank, size_t index) { return double(rank << 40 | index << 8); };
        for (auto& face : faces)
            for (unsigned i = 0; i < face.count; i++) {
                unsigned source = sources[face.at + i];
                sent.push_back({source, label(rank, source)});
                ghosts.push_back({face.target + (indexed ? i : source - face.source), label(face.from, source)});
            }
        for (auto list : {&sent, &ghosts}) std::sort(list->begin(), list->end()), list->erase(std::unique(list->begin(), list->end()), list->end());
    }

    void add(Face face, int rank) {
        face.tag = faces.size(), face.local = face.to == rank, face.at = ghost_count, ghost_count += face.count;
        faces.push_back(face);
    }

    void add_ring(int rank, int ranks) {
        unsigned owned = edge * edge * edge, half = 3 * edge * edge;
        int around[2] = {(rank + ranks - 1) % ranks, (rank + 1) % ranks};
        for (unsigned way : {0, 1}) add({.to = around[1 - way], .from = around[way], .count = half, .target = owned + way * half}, rank);
        for (size_t ghost = 0; ghost < 2 * half; ghost++) sources.push_back(ghost * 2654435761 % owned);
        cells = owned + 2 * half;
    }

    void add_cube(int rank, int ranks) {
        // As even as can be, with the largest first.
        std::vector<int> extents(dimensions, 1);
        for (int left = ranks, factor = ranks; left > 1; factor--) {
            bool prime = true;
            for (int other = 2; other < factor; other++) prime &= factor % other != 0;
            for (; prime && left % factor == 0; left /= factor) *std::min_element(extents.begin(), extents.end()) *= factor;
        }
        std::sort(extents.rbegin(), extents.rend());
        std::vector<unsigned> strides(dimensions);
        for (int dimension = dimensions; dimension-- > 0; cells *= edge + 2) strides[dimension] = cells;
        for (int dimension = 0, step = ranks; dimension < dimensions; dimension++) {
            int extent = extents[dimension], at = rank / (step /= extent) % extent;
            Face face{.count = 1, .counts = {1, 1, 1}};
            unsigned start = 0;
            for (int other = dimensions, axis = 0; other-- > 0;)
                if (other != dimension) face.counts[axis] = edge, face.strides[axis++] = strides[other], face.count *= edge, start += strides[other];
            for (int way : {-1, 1}) {
                face.to = rank + ((at + way + extent) % extent - at) * step, face.from = rank + ((at - way + extent) % extent - at) * step;
                face.source = start + (way < 0 ? 1 : edge) * strides[dimension], face.target = start + (way < 0 ? edge + 1 : 0) * strides[dimension];
                add(face, rank);
                for (unsigned i = 0; i < face.count; i++)
                    sources.push_back(face.source + i % edge * face.strides[0] + i / edge % edge * face.strides[1] + i / edge / edge * face.strides[2]);
            }
        }
    }
};
