// The GPU form of the sweep in sweep.rs.

#include "../common/items.cuh"

struct Sweep {
    const double2 *source, *from;
    double2* to;
    Index shape[4];
    double2 hop;
    Index rim;
};

extern "C" __global__ void sweep(const Sweep s) {
    FOR_EACH(site, s.shape[0] * s.shape[1] * s.shape[2] * s.shape[3]) {
        Index strides[4], stride = 1;
        unsigned rest = site, depth = ~0u;
#pragma unroll
        for (int axis = 3; axis >= 0; axis--) {
            unsigned extent = s.shape[axis], at = rest % extent;
            depth = min(depth, min(at, extent - 1 - at));
            strides[axis] = stride, stride *= extent, rest /= extent;
        }
        if (depth == 0 || (depth == 1) != s.rim) continue;
        double2 total = s.source[site];
#pragma unroll
        for (int axis = 3; axis >= 0; axis--) {
            double2 ahead = s.from[site + strides[axis]], behind = s.from[site - strides[axis]];
            total.x += s.hop.x * (ahead.x + behind.x) - s.hop.y * (ahead.y - behind.y);
            total.y += s.hop.x * (ahead.y + behind.y) + s.hop.y * (ahead.x - behind.x);
        }
        s.to[site] = total;
    }
}
