// One rank's part in an operation. This matches crates/rankwire-cli/src/bench/operation.rs.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <utility>

struct Shape {
    std::string operation;
    int rank, ranks;
    // The floats in a block.
    size_t count;
    int root = 0;

    bool is(std::initializer_list<const char*> names) const {
        return std::find(names.begin(), names.end(), operation) != names.end();
    }
    bool broadcasts() const { return is({"broadcast", "broadcast-arrays"}); }
    bool scatters() const { return is({"scatter", "scatter-varying"}); }
    bool gathers() const { return is({"gather", "gather-varying"}); }
    bool exchanges() const { return is({"all-to-all", "all-to-all-varying", "migrate"}); }
    bool several_arrays() const { return is({"all-reduce-arrays", "broadcast-arrays"}); }

    int previous() const { return (rank + ranks - 1) % ranks; }
    int next() const { return (rank + 1) % ranks; }
    bool in_place() const { return broadcasts() || several_arrays() || is({"all-reduce-in-place"}); }
    int arrays() const { return is({"barrier"}) ? 0 : is({"all-reduce-batch"}) ? 4 : several_arrays() ? 2 : 1; }
    int summed_arrays() const { return is({"all-reduce-arrays"}) ? arrays() : 1; }
    int input_blocks() const { return scatters() || exchanges() || is({"reduce-scatter"}) ? ranks : 1; }
    int output_blocks() const { return gathers() || exchanges() || is({"all-gather", "all-gather-varying"}) ? ranks : 1; }

    bool sends(int array) const { return !(broadcasts() || scatters()) || (rank == root && array == 0); }

    bool receives(int array) const {
        if (broadcasts()) return !sends(array);
        if (gathers() || is({"reduce"})) return rank == root;
        return sources(0).first < sources(0).second;
    }

    // The first and one past the last of the ranks whose inputs make up a block of the output.
    std::pair<int, int> sources(int block) const {
        if (broadcasts() || scatters()) return {root, root + 1};
        if (is({"send-receive", "channel"})) return {previous(), previous() + 1};
        if (output_blocks() > 1) return {block, block + 1};
        // A scan has no root to take turns, so it changes direction.
        if (root % 2 && is({"scan", "exclusive-scan"})) return {is({"scan"}) ? rank : rank + 1, ranks};
        return {0, is({"scan"}) ? rank + 1 : is({"exclusive-scan"}) ? rank : ranks};
    }
};
