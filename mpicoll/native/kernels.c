/* Builds the kernels for each instruction set and says which of them this CPU can run. */
#include "kernels.h"

#include <math.h>

#include "halves.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "mpicoll needs a little-endian CPU"
#endif

typedef uint32_t Pair __attribute__((aligned(2), may_alias));

/* The CPU's string copy writes whole cache lines without reading them first, so a line that a peer
 * holds need not cross to this core. Between cache domains that is several times faster than a loop. */
#ifdef __x86_64__
static bool fast_string_copies;
#endif
enum { STRING_COPY_BYTES = 1024, PREFETCH_BYTES = 2048, COPY_AHEAD_BYTES = 1024 };

#define NEGLIGIBLE 1e-36f
#define EACH(i, count) for (size_t i = 0; i < (size_t)(count); i++)
#define DIVIDES(type) ((type)0.5 != 0)

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) (1u * (a) * (b))                       /* 1u: narrow integers would be promoted to signed int */
#define LESSER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b)) /* NaN spreads from either side */
#define GREATER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define BOTH(a, b) ((a) & (b))
#define EITHER(a, b) ((a) | (b))
#define DIFFERENT(a, b) ((a) ^ (b))

/* Signed integers add and multiply as their unsigned twins do, wrapping as in NumPy. */
#define ORDERED(X, name, type, wide, kind)  \
    X(min_##name, type, wide, kind, LESSER) \
    X(max_##name, type, wide, kind, GREATER)
#define ARITHMETIC(X, name, type, wide, kind)  \
    X(sum_##name, type, wide, kind, ADD)       \
    X(prod_##name, type, wide, kind, MULTIPLY) \
    ORDERED(X, name, type, wide, kind)
#define INTEGERS(X, bits)                                         \
    ARITHMETIC(X, u##bits, uint##bits##_t, uint##bits##_t, PLAIN) \
    ORDERED(X, i##bits, int##bits##_t, int##bits##_t, PLAIN)
#define EVERY_FOLD(X)                          \
    INTEGERS(X, 8)                             \
    INTEGERS(X, 16)                            \
    INTEGERS(X, 32)                            \
    INTEGERS(X, 64)                            \
    ARITHMETIC(X, f16, uint16_t, float, F16)   \
    ARITHMETIC(X, bf16, uint16_t, float, BF16) \
    ARITHMETIC(X, f32, float, float, PLAIN)    \
    ARITHMETIC(X, f64, double, double, PLAIN)  \
    X(and_u8, uint8_t, uint8_t, PLAIN, BOTH)   \
    X(or_u8, uint8_t, uint8_t, PLAIN, EITHER)  \
    X(xor_u8, uint8_t, uint8_t, PLAIN, DIFFERENT)

#define READ_PLAIN(value) (value)
#define WRITE_PLAIN(value) (value)
#define READ_F16 from_float16
#define WRITE_F16 to_float16
#define READ_BF16 from_bfloat16
#define WRITE_BF16 to_bfloat16

/* What is left after the last whole block, one element at a time. */
#define FOLD_SINGLY(name, type, wide, kind, op)                                                       \
    __attribute__((noinline)) static void name##_singly(const Operands *all, size_t at, size_t end) { \
        for (; at < end; at += sizeof(type)) {                                                        \
            wide total = READ_##kind(*(const type *)(all->sources[0] + at));                          \
            for (int source = 1; source < all->source_count; source++) {                              \
                wide next = READ_##kind(*(const type *)(all->sources[source] + at));                  \
                total = (wide)op(total, next);                                                        \
            }                                                                                         \
            if (DIVIDES(wide) && all->divisor != 1) total /= (wide)all->divisor;                      \
            for (int target = 0; target < all->target_count; target++)                                \
                *(type *)(all->targets[target] + at) = WRITE_##kind(total);                           \
        }                                                                                             \
    }
EVERY_FOLD(FOLD_SINGLY)

#define COMPLEX_PRODUCT(name, type)                                      \
    static void name(const Operands *all, size_t bytes) {                \
        for (size_t at = 0; at < bytes; at += 2 * sizeof(type)) {        \
            const type *next = (const type *)(all->sources[0] + at);     \
            type total[2] = {next[0], next[1]};                          \
            for (int source = 1; source < all->source_count; source++) { \
                next = (const type *)(all->sources[source] + at);        \
                type real = total[0] * next[0] - total[1] * next[1];     \
                total[1] = total[0] * next[1] + total[1] * next[0];      \
                total[0] = real;                                         \
            }                                                            \
            for (int target = 0; target < all->target_count; target++)   \
                memcpy(all->targets[target] + at, total, sizeof total);  \
        }                                                                \
    }
COMPLEX_PRODUCT(prod_c64, float)
COMPLEX_PRODUCT(prod_c128, double)

#define NAMED(name) name##_portable
#define SET_NAME "portable"
#define TARGET
#define VECTOR 16
#include "loops.h"

#ifdef __x86_64__
#define NAMED(name) name##_avx2
#define SET_NAME "avx2"
#define TARGET __attribute__((target("avx2,f16c,prfchw")))
#define VECTOR 32
#include "loops.h"

#define NAMED(name) name##_avx512
#define SET_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,prfchw")))
#define VECTOR 64
#include "loops.h"
#endif

const Kernels *kernels = &kernels_portable;

const Kernels *supported_kernels(int index) {
#ifdef __x86_64__
    enum { ENHANCED_STRINGS = 1 << 9, ZEN_5_FAMILY = 0x1a };
    unsigned signature = 0, features = 0, extended = 0, unused;
    __get_cpuid(1, &signature, &unused, &features, &unused);
    __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
    unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    /* Earlier AMD cores have the instruction, but are slow at it for many alignments. */
    fast_string_copies = (extended & ENHANCED_STRINGS) && (!__builtin_cpu_is("amd") || family >= ZEN_5_FAMILY);
    bool avx2 = __builtin_cpu_supports("avx2") && (features & bit_F16C);
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && index-- == 0) return &kernels_avx512;
    if (avx2 && index-- == 0) return &kernels_avx2;
#endif
    return index == 0 ? &kernels_portable : NULL;
}
