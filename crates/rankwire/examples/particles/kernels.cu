// The GPU forms of the steps in physics.rs, whose constants these match.

#include "../common/items.cuh"

constexpr double BOX = 4294967296.0, CUTOFF = BOX / 16, REPULSION = 2e4, ATTRACTION = 20, TURN = 6.283185307179586;
constexpr double FIXED_POINT = 1073741824.0;
constexpr int MODES = 6;

struct Vector {
    long long lanes[4];
};

struct Step {
    Vector *positions, *velocities, *forces, *extra;
    const uint2* pairs;
    Index count;
};

void add(long long& total, long long term) { atomicAdd((Index*)&total, (Index)term); }

double charge(const Vector& position) { return position.lanes[3] % 2 * 2 - 1; }

double phase(const Vector& position, int mode) { return unsigned(position.lanes[mode % 3] * (mode / 3 + 1)) * (TURN / BOX); }

extern "C" __global__ void advance(const Step s) {
    FOR_EACH(i, s.count) for (int axis = 0; axis < 3; axis++) {
        s.velocities[i].lanes[axis] += s.forces[i].lanes[axis] + s.extra[i].lanes[axis];
        s.positions[i].lanes[axis] += s.velocities[i].lanes[axis];
    }
}

extern "C" __global__ void clear(const Step s) {
    FOR_EACH(i, s.count) s.forces[i] = {};
}

extern "C" __global__ void repel(const Step s) {
    FOR_EACH(i, s.count) {
        uint2 pair = s.pairs[i];
        const long long *one = s.positions[pair.x].lanes, *other = s.positions[pair.y].lanes;
        double apart[3] = {(one[0] - other[0]) / CUTOFF, int(one[1] - other[1]) / CUTOFF, int(one[2] - other[2]) / CUTOFF};
        double overlap = 1 - (apart[0] * apart[0] + apart[1] * apart[1] + apart[2] * apart[2]);
        for (int axis = 0; axis < 3 && overlap > 0; axis++) {
            long long force = REPULSION * overlap * apart[axis];
            add(s.forces[pair.x].lanes[axis], force), add(s.forces[pair.y].lanes[axis], -force);
        }
    }
}

// The forces are the modes' amplitudes.
extern "C" __global__ void spread(const Step s) {
    FOR_EACH(i, s.count) for (int mode = 0; mode < MODES; mode++) {
        double weight = FIXED_POINT * charge(s.positions[i]), angle = phase(s.positions[i], mode);
        add(s.forces[mode].lanes[0], weight * cos(angle)), add(s.forces[mode].lanes[1], weight * sin(angle));
    }
}

// The extra vectors are the modes' amplitudes.
extern "C" __global__ void interpolate(const Step s) {
    FOR_EACH(i, s.count) {
        Vector force = {};
#pragma unroll
        for (int mode = 0; mode < MODES; mode++) {
            double angle = phase(s.positions[i], mode), field = s.extra[mode].lanes[0] * sin(angle) - s.extra[mode].lanes[1] * cos(angle);
            force.lanes[mode % 3] += (long long)(ATTRACTION / FIXED_POINT * charge(s.positions[i]) * field / (mode / 3 + 1));
        }
        s.forces[i] = force;
    }
}
