// Reduces and copies the buffers of many ranks. `src/gpu/reduce.rs` mirrors the structs and
// constants, `src/host/reduce.rs` has the same arithmetic, and
// `transports/cuda/kernels/build_ptx.py` turns this file into `reduce.ptx`.
//
// One thread reads an element of every source before it writes that of any target, so a target may
// be a source.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define THREADS 256
#define PACK 16
#define PACKS_PER_THREAD 4
#define MAX_RANKS 32
#define INLINE static __device__ __forceinline__

enum Op { SUM, PRODUCT, MINIMUM, MAXIMUM, AVERAGE, AND, OR, XOR };

// `len` bytes at `from` in some ranks' inputs are combined, and stored at `to` in some outputs.
struct Task {
    u64 from;
    u64 to;
    u64 len;
    u32 first_source, end_of_sources;
    u32 first_target, end_of_targets;
};

struct Job {
    u64 inputs[MAX_RANKS];
    u64 outputs[MAX_RANKS];  // one that is 0 is left out
    Task tasks[MAX_RANKS];
    // Unless `slots` is 0, `inputs[0]` is the input of `rank`, and each other rank's is in its slot.
    u64 slots;
    u64 slot_len;
    u64 cancelled;  // unless it is 0, the address of a word; unless that is 0, nothing is done
    u32 rank;
    u32 blocks_per_task;
    u32 op;
    u32 is_signed;
    u32 element_size;
};

template <class To, class From> INLINE To bit_cast(From value) {
    union {
        From from;
        To to;
    } both = {value};
    return both.to;
}

#define EACH_LANE _Pragma("unroll") for (u32 lane = 0; lane < LANES; lane++)
#define COMBINE(expression)                \
    EACH_LANE {                            \
        Wide a = so_far[lane];             \
        Wide b = next[lane];               \
        so_far[lane] = (Wide)(expression); \
    }                                      \
    break

// Signed or not, as the job says.
template <class StoredType, class WideType> struct Integer {
    typedef StoredType Stored;
    typedef WideType Wide;
    static const u32 LANES = PACK / sizeof(Stored);

    INLINE Wide widen(Stored value) { return value; }
    INLINE Stored narrow(Wide value) { return (Stored)value; }
    INLINE Wide sign_bit(const Job &job) { return (Wide)job.is_signed << (8 * sizeof(Stored) - 1); }

    INLINE void combine(const Job &job, Wide *so_far, const Wide *next) {
        Wide sign = sign_bit(job);
        switch (job.op) {
            case PRODUCT: COMBINE(a * b);
            case MINIMUM: COMBINE((b ^ sign) < (a ^ sign) ? b : a);
            case MAXIMUM: COMBINE((b ^ sign) > (a ^ sign) ? b : a);
            case AND: COMBINE(a & b);
            case OR: COMBINE(a | b);
            case XOR: COMBINE(a ^ b);
            default: COMBINE(a + b);
        }
    }

    // `average_integers` computes the averages.
    INLINE Wide divide(const Job &, Wide sum, u32) { return sum; }
};

template <class StoredType, class WideType> struct Real {
    typedef StoredType Stored;
    typedef WideType Wide;
    static const u32 LANES = PACK / sizeof(Stored);

    INLINE void combine(const Job &job, Wide *so_far, const Wide *next) {
        switch (job.op) {
            case PRODUCT: COMBINE(a * b);
            case MINIMUM: COMBINE(b < a || b != b ? b : a);
            case MAXIMUM: COMBINE(b > a || b != b ? b : a);
            default: COMBINE(a + b);
        }
    }

    INLINE Wide divide(const Job &, Wide sum, u32 count) { return sum / (Wide)count; }
};

template <class Bits, class Number> struct Native : Real<Bits, Number> {
    INLINE Number widen(Bits bits) { return bit_cast<Number>(bits); }
    INLINE Bits narrow(Number value) { return bit_cast<Bits>(value); }
};

struct Bfloat : Real<u16, float> {
    INLINE float widen(u16 bits) { return bit_cast<float>((u32)bits << 16); }

    INLINE u16 narrow(float value) {
        u32 bits = bit_cast<u32>(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct Half : Real<u16, float> {
    static const u32 REBIAS = 112 << 23, SMALLEST_NORMAL = 113 << 23, TOO_LARGE = 143 << 23;

    INLINE float widen(u16 bits) {
        u32 sign = (u32)(bits & 0x8000) << 16, rest = (u32)(bits & 0x7fff) << 13;
        float subnormal = bit_cast<float>(rest + SMALLEST_NORMAL) - bit_cast<float>(SMALLEST_NORMAL);
        u32 normal = rest + (rest >= 31 << 23 ? 2 * REBIAS : REBIAS);
        return bit_cast<float>(sign | (rest < 1 << 23 ? bit_cast<u32>(subnormal) : normal));
    }

    INLINE u16 narrow(float value) {
        u32 bits = bit_cast<u32>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
        u32 subnormal = bit_cast<u32>(bit_cast<float>(rest) + 0.5f) - bit_cast<u32>(0.5f);
        u32 normal = (rest - REBIAS + 0xfff + (rest >> 13 & 1)) >> 13;
        u32 finite = rest < SMALLEST_NORMAL ? subnormal : normal;
        return value != value ? 0x7e00 : sign | (rest >= TOO_LARGE ? 0x7c00 : finite);
    }
};

// The bytes that a thread handles at once. `len` is less than a pack at the end of a task.
template <class Stored> union Pack {
    static const u32 LANES = PACK / sizeof(Stored);
    uint4 whole;
    Stored lanes[LANES];

    INLINE Pack load(u64 from, u32 len) {
        Pack pack = {};
        if (len == PACK && from % PACK == 0) {
            pack.whole = __ldcg((const uint4 *)from);
        } else {
            EACH_LANE if (lane * sizeof(Stored) < len) pack.lanes[lane] = ((Stored *)from)[lane];
        }
        return pack;
    }

    INLINE void store(u64 to, u32 len, const Pack &pack) {
        if (len == PACK && to % PACK == 0) {
            __stcg((uint4 *)to, pack.whole);
        } else {
            EACH_LANE if (lane * sizeof(Stored) < len) ((Stored *)to)[lane] = pack.lanes[lane];
        }
    }
};

INLINE u64 input_of(const Job &job, u32 rank) {
    if (!job.slots) return job.inputs[rank];
    return rank == job.rank ? job.inputs[0] : job.slots + rank * job.slot_len;
}

template <class Type> INLINE void reduce_pack(const Job &job, const Task &task, u64 at) {
    typedef Pack<typename Type::Stored> Bytes;
    const u32 LANES = Type::LANES;
    u32 len = min(task.len - at, (u64)PACK);
    typename Type::Wide so_far[LANES] = {}, next[LANES];
    // Each load starts before the one before it is used, which keeps two in flight.
    Bytes pack = {}, ahead = {};
#pragma unroll 1
    for (u32 rank = task.first_source; rank <= task.end_of_sources; rank++) {
        pack = ahead;
        if (rank < task.end_of_sources) ahead = Bytes::load(input_of(job, rank) + task.from + at, len);
        EACH_LANE next[lane] = Type::widen(pack.lanes[lane]);
        if (rank > task.first_source + 1) {
            Type::combine(job, so_far, next);
        } else {
            EACH_LANE so_far[lane] = next[lane];
        }
    }
    if (job.op == AVERAGE) {
        u32 count = task.end_of_sources - task.first_source;
        EACH_LANE so_far[lane] = Type::divide(job, so_far[lane], count);
    }
    EACH_LANE pack.lanes[lane] = Type::narrow(so_far[lane]);
#pragma unroll 1
    for (u32 rank = task.first_target; rank < task.end_of_targets; rank++) {
        if (job.outputs[rank]) Bytes::store(job.outputs[rank] + task.to + at, len, pack);
    }
}

// No type holds the sum, so quotients and remainders are added up apart. Flipping the sign bit makes
// signed numbers unsigned ones of the same order.
template <class Stored> INLINE void average_pack(const Job &job, const Task &task, u64 at) {
    u64 end = min(task.len, at + PACK), count = task.end_of_sources - task.first_source;
    u64 sign = (u64)job.is_signed << (8 * sizeof(Stored) - 1);
#pragma unroll 1
    for (; at < end; at += sizeof(Stored)) {
        u64 mean = 0, rest = 0;
#pragma unroll 1
        for (u32 rank = task.first_source; rank < task.end_of_sources; rank++) {
            u64 value = *(const Stored *)(input_of(job, rank) + task.from + at) ^ sign;
            mean += value / count;
            rest += value % count;
        }
        mean += rest / count;
        mean += mean < sign && rest % count != 0;  // towards zero
#pragma unroll 1
        for (u32 rank = task.first_target; rank < task.end_of_targets; rank++) {
            if (job.outputs[rank]) *(Stored *)(job.outputs[rank] + task.to + at) = (Stored)(mean ^ sign);
        }
    }
}

template <void (*handle)(const Job &, const Task &, u64)> INLINE void each_pack(const Job &job) {
    // Once the streams have been released, the ranks may use their buffers for anything else. The
    // word is in host memory, so it is read through the cache.
    if (job.cancelled && __ldca((const u32 *)job.cancelled)) return;
    const Task &task = job.tasks[blockIdx.x / job.blocks_per_task];
    u64 first = (u64)(blockIdx.x % job.blocks_per_task) * PACKS_PER_THREAD * THREADS + threadIdx.x;
#pragma unroll 1
    for (u32 turn = 0; turn < PACKS_PER_THREAD; turn++) {
        u64 at = (first + turn * THREADS) * PACK;
        if (at < task.len) handle(job, task, at);
    }
}

template <class Type> INLINE void reduce(const Job &job) { each_pack<reduce_pack<Type>>(job); }

extern "C" __global__ void __launch_bounds__(THREADS) average_integers(const __grid_constant__ Job job) {
    switch (job.element_size) {
        case 1: return each_pack<average_pack<u8>>(job);
        case 2: return each_pack<average_pack<u16>>(job);
        case 4: return each_pack<average_pack<u32>>(job);
        default: return each_pack<average_pack<u64>>(job);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_8(const __grid_constant__ Job job) {
    reduce<Integer<u8, u32>>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_16(const __grid_constant__ Job job) {
    reduce<Integer<u16, u32>>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_32(const __grid_constant__ Job job) {
    reduce<Integer<u32, u32>>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_64(const __grid_constant__ Job job) {
    reduce<Integer<u64, u64>>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_f16(const __grid_constant__ Job job) {
    reduce<Half>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_bf16(const __grid_constant__ Job job) {
    reduce<Bfloat>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_f32(const __grid_constant__ Job job) {
    reduce<Native<u32, float>>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce_f64(const __grid_constant__ Job job) {
    reduce<Native<u64, double>>(job);
}
