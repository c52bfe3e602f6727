// One rank's part in an operation. This matches crates/rankwire-cli/src/bench/operation.rs.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "cases.h"

struct Shape {
    std::string operation;
    int rank, ranks;
    Element element;
    // The elements in the longest block.
    size_t count;
    // The length of the block that each rank gives to a gather, or else of those that it gets.
    std::vector<size_t> shares;
    int root = 0;

    Shape(const Case& timed, int rank, int ranks)
        : operation(timed.operation), rank(rank), ranks(ranks), element(timed.element()), count(timed.size / size_of(element)), shares{count} {
        while (int(shares.size()) < ranks) shares.push_back(shares.back() / timed.skew);
    }

    size_t bytes(size_t elements) const { return elements * size_of(element); }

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

    size_t shares_before(int end) const { return std::accumulate(shares.begin(), shares.begin() + end, size_t(0)); }
    size_t input_len() const { return input_blocks() > 1 ? shares_before(ranks) : shares[rank]; }
    // Where the block for rank `to` starts in an input.
    size_t input_start(int to) const { return input_blocks() > 1 ? shares_before(to) : 0; }
    size_t count_between(int from, int to) const { return shares[input_blocks() > 1 ? to : from]; }
    size_t output_start(int block) const { return input_blocks() > 1 ? block * shares[rank] : shares_before(block); }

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
