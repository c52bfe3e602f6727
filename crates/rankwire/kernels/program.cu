// Runs a short program of transfers and barriers. src/gpu/program.rs writes the programs.
//
// A transfer is cut into tiles, which are dealt over the blocks. A barrier is across all blocks of
// all parties: each party has a rising flag in the memory of every other.

#include "combine.cuh"

constexpr u32 THREADS = 256;
// A copy has half the sources, so it needs twice the tile to keep as many loads in flight.
constexpr u32 REDUCE_TILE_BYTES = 8192, COPY_TILE_BYTES = 16384;
constexpr u32 WORDS = 248;
constexpr u32 MAX_RANKS = 64;
// No grid has more blocks than this.
constexpr u64 FLAG_STEP = 4096;

// In the order of `Kind` in src/element.rs. Plain data is copied.
enum class Kind : u8 {
    Plain, I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64,
    ComplexF32, ComplexF64, LocatedI32, LocatedI64, LocatedF32, LocatedF64
};

// With no sources, a barrier. A transfer's next words are its length in bytes, then its addresses.
struct Instruction {
    u8 sources;
    u8 targets;
    // The alignment of all addresses and the length: 16, 4 or 1.
    u8 alignment;
    Kind kind;
    Reduction reduction;
};

// What each party's leader keeps in memory that the others can write.
struct Signals {
    u64 flags[MAX_RANKS];
    u32 arrived_blocks;
};

struct Program {
    // The number of the last barrier before this program.
    u64 barriers;
    const volatile u64* fault;
    u64 signals, signals_stride;
    // A bit for each rank that leads a party.
    u64 leaders;
    u32 rank;
    u32 several_gpus;
    // The call is this one launch on every party, and all their blocks fit on the GPU together.
    u64 brief;
    u64 length;
    u64 words[WORDS];

    Signals* signals_of(u32 leader) const { return (Signals*)(signals + leader * signals_stride); }
};

// Orders this thread's accesses, and those it has seen, for every party.
void fence(const Program& program) {
    if (program.several_gpus) asm volatile("fence.acq_rel.sys;" ::: "memory");
    else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

u64 acquire(const Program& program, const u64* flag) {
    u64 value;
    if (program.several_gpus) asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    else asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

// Tells every party, from the first warp, that this block has reached barrier `number`. A party's
// flag rises by FLAG_STEP once all its blocks have.
void signal(const Program& program, u64 number, bool opens) {
    auto for_each_flag = [&](auto act) {
        for (u32 leader = threadIdx.x; leader < MAX_RANKS; leader += 32)
            if (program.leaders >> leader & 1) act(&program.signals_of(leader)->flags[program.rank]);
    };
    // When a program starts, the stream's earlier work is complete, so one block can speak for all.
    bool speaks = blockIdx.x == 0;
    bool alone = opens && !program.brief;
    if (alone && !speaks) return;
    if (!opens || program.several_gpus) fence(program);
    if (!program.several_gpus) {
        u64 share = alone ? FLAG_STEP : speaks ? FLAG_STEP - (gridDim.x - 1) : 1;
        return for_each_flag([&](u64* flag) { asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(flag), "l"(share) : "memory"); });
    }
    // Not every link between GPUs carries atomic operations, so the last block stores the flags.
    if (!alone && gridDim.x > 1) {
        u32* arrived = &program.signals_of(program.rank)->arrived_blocks;
        if (!__any_sync(~0u, threadIdx.x == 0 && atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1)) return;
        fence(program);
    }
    for_each_flag([&](u64* flag) { *(volatile u64*)flag = number * FLAG_STEP; });
}

// False if the block is to stop: its work is over, or the group has a fault.
bool barrier(const Program& program, u64 number, bool opens, bool closes) {
    if (!opens) __syncthreads();
    if (threadIdx.x < 32) signal(program, number, opens);
    // One block is enough to hold back the stream.
    if (closes && blockIdx.x != gridDim.x - 1) return false;
    u32 leader = threadIdx.x;
    bool faulted = false;
    if (leader < MAX_RANKS && (program.leaders >> leader & 1) && !(leader == program.rank && (closes || (opens && !program.brief)))) {
        const u64* flag = &program.signals_of(program.rank)->flags[leader];
        // The fault word is in host memory, which is slow to read.
        for (u32 looks = 1; !faulted && acquire(program, flag) < number * FLAG_STEP; looks++)
            faulted = looks % 256 == 0 && *program.fault != 0;
    }
    return !__syncthreads_or(faulted);
}

template <int BYTES> struct Unit;
template <> struct Unit<1> { using Type = u8; };
template <> struct Unit<2> { using Type = u16; };
template <> struct Unit<4> { using Type = u32; };
template <> struct Unit<8> { using Type = u64; };
template <> struct Unit<16> { using Type = uint4; };

struct Transfer {
    const u64* addresses;
    u32 sources, targets;
    Reduction reduction;
};

// Works on `bytes` at `offset` with accesses of `ACCESS` bytes, past the first-level cache.
template <typename Rule, int ACCESS, int WIDE_PACKS = 2> void run_tile(const Transfer transfer, u64 offset, u32 bytes) {
    using Item = typename Rule::Item;
    using Total = typename Rule::Total;
    using Access = typename Unit<ACCESS>::Type;
    constexpr int PACK = ACCESS > sizeof(Item) ? ACCESS : sizeof(Item);
    constexpr int LANES = PACK / sizeof(Item);
    // As many loads in flight as the registers allow.
    constexpr int PACKS = LANES > 4 ? 1 : PACK == 16 ? WIDE_PACKS : 4;
    struct Pack { Access parts[PACK / ACCESS]; };
    struct Items { Item lanes[LANES]; };

    // Opaque, or every rule's offsets would be worked out at the kernel's start and then spilled.
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));

#pragma unroll 1
    for (u32 first = thread * PACK; first < bytes; first += THREADS * PACK * PACKS) {
        auto for_each_access = [&](u64 address, auto act) {
#pragma unroll
            for (int pack = 0; pack < PACKS; pack++)
#pragma unroll
                for (int part = 0; part < PACK / ACCESS; part++)
                    if (first + pack * THREADS * PACK < bytes)
                        act((Access*)(address + offset + first) + pack * THREADS * (PACK / ACCESS) + part, pack, part);
        };
        auto load = [&](u32 source, Pack (&packs)[PACKS]) {
            for_each_access(transfer.addresses[source], [&](Access* at, int pack, int part) { packs[pack].parts[part] = __ldcg(at); });
        };
        auto widen = [](const Pack (&packs)[PACKS], Total (&totals)[PACKS * LANES]) {
#pragma unroll
            for (int i = 0; i < PACKS * LANES; i++) totals[i] = Rule::widen(bit_cast<Items>(packs[i / LANES]).lanes[i % LANES]);
        };

        Pack packs[PACKS] = {}, ahead[PACKS] = {};
        Total totals[PACKS * LANES], next[PACKS * LANES];
        load(0, packs);
        if (transfer.sources > 1) load(1, ahead);
        widen(packs, totals);
#pragma unroll 1
        for (u32 source = 1; source < transfer.sources; source++) {
            widen(ahead, next);
            if (source + 1 < transfer.sources) load(source + 1, ahead);
            Rule::merge(totals, next, transfer.reduction);
        }
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            Items items;
#pragma unroll
            for (int lane = 0; lane < LANES; lane++)
                items.lanes[lane] = Rule::finish(totals[pack * LANES + lane], transfer.reduction, transfer.sources);
            packs[pack] = bit_cast<Pack>(items);
        }
#pragma unroll 1
        for (u32 target = 0; target < transfer.targets; target++)
            for_each_access(transfer.addresses[transfer.sources + target], [&](Access* at, int pack, int part) { __stcg(at, packs[pack].parts[part]); });
    }
}

struct Tile {
    Transfer transfer;
    u32 alignment;
    u64 offset;
    u32 bytes;

    template <typename Rule> void combine() const {
        if (alignment == 16) run_tile<Rule, 16>(transfer, offset, bytes);
        else run_tile<Rule, alignof(typename Rule::Item)>(transfer, offset, bytes);
    }

    template <typename T, typename Unsigned, typename Wide> void combine_integers() const {
        if (transfer.reduction == Average) run_tile<IntegerAverage<T, Wide>, sizeof(T)>(transfer, offset, bytes);
        else combine<Integer<T, Unsigned>>();
    }

    void copy() const {
        Transfer one_source{transfer.addresses, 1, transfer.targets};
        if (alignment == 16) run_tile<Copy<uint4>, 16, 4>(one_source, offset, bytes);
        else if (alignment == 4) run_tile<Copy<u32>, 4>(one_source, offset, bytes);
        else run_tile<Copy<u8>, 1>(one_source, offset, bytes);
    }

    void run(Kind kind) const {
        switch (kind) {
        case Kind::Plain: return copy();
        case Kind::I8: return combine_integers<i8, u32, i32>();
        case Kind::U8: return combine_integers<u8, u32, u32>();
        case Kind::I16: return combine_integers<i16, u32, i32>();
        case Kind::U16: return combine_integers<u16, u32, u32>();
        case Kind::I32: return combine_integers<i32, u32, i64>();
        case Kind::U32: return combine_integers<u32, u32, u64>();
        case Kind::I64: return combine_integers<i64, u64, __int128>();
        case Kind::U64: return combine_integers<u64, u64, unsigned __int128>();
        case Kind::F16: return combine<Float<F16>>();
        case Kind::Bf16: return combine<Float<Bf16>>();
        case Kind::F32: case Kind::ComplexF32: return combine<Float<F32>>();
        case Kind::F64: case Kind::ComplexF64: return combine<Float<F64>>();
        case Kind::LocatedI32: return combine<Extreme<i32, u32>>();
        case Kind::LocatedI64: return combine<Extreme<i64, u64>>();
        case Kind::LocatedF32: return combine<Extreme<float, u32, Float<F32>>>();
        case Kind::LocatedF64: return combine<Extreme<double, u64, Float<F64>>>();
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) run_program(const __grid_constant__ Program program) {
    // From sm_90 on, this is uncommented, and the kernel is launched ahead of its turn in the stream.
    asm volatile("//sm_90 griddepcontrol.wait;" ::: "memory");
    u64 barriers = program.barriers;
    // Consecutive transfers start on different blocks, so that many small ones run side by side.
    u32 tile = blockIdx.x;
    for (u32 at = 0; at < program.length;) {
        Instruction instruction = bit_cast<Instruction>(program.words[at]);
        if (instruction.sources == 0) {
            if (!barrier(program, ++barriers, at == 0, at + 1 == program.length)) return;
            // Every party's blocks are running, so the stream's next kernel cannot crowd them out.
            if (program.brief) asm volatile("//sm_90 griddepcontrol.launch_dependents;" ::: "memory");
            tile = blockIdx.x;
            at++;
            continue;
        }
        u64 length = program.words[at + 1];
        Transfer transfer{&program.words[at + 2], instruction.sources, instruction.targets, instruction.reduction};
        bool copies = instruction.kind == Kind::Plain;
        u64 tile_bytes = copies ? COPY_TILE_BYTES : REDUCE_TILE_BYTES;
        u32 tiles = 1 + (copies ? (length - 1) / COPY_TILE_BYTES : (length - 1) / REDUCE_TILE_BYTES);
        for (; tile < tiles; tile += gridDim.x) {
            u64 offset = tile * tile_bytes;
            Tile{transfer, instruction.alignment, offset, u32(min(length - offset, tile_bytes))}.run(instruction.kind);
        }
        tile -= tiles;
        at += 2 + instruction.sources + instruction.targets;
    }
}
