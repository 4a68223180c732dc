/* float16 and bfloat16 to and from float32, rounding to nearest even. */
#ifndef MPICOLL_HALVES_H
#define MPICOLL_HALVES_H

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

/* Leaves the result in the upper 16 bits. Arithmetic on bfloat16 values yields only NaNs whose
 * lower bits are clear, so the carry cannot turn one into a number. */
INLINE uint32_t round_upper(float value) {
    uint32_t bits = bits_of(value);
    return bits + 0x7fff + (bits >> 16 & 1);
}

INLINE uint16_t to_bfloat16(float value) {
    return (uint16_t)((value != value ? bits_of(value) | 0x400000 : round_upper(value)) >> 16);
}

INLINE float from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    uint32_t normal = (rest << 13) + (112u << 23), special = rest << 13 | 0x7f800000;
    uint32_t subnormal = bits_of((float)(int32_t)rest * 0x1p-24f);
    return float_of(sign | (rest >= 0x7c00 ? special : rest >= 0x400 ? normal : subnormal));
}

INLINE uint16_t to_float16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7fffffff;
    uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    /* Beside 0.5, float32's last place is float16's smallest step, so the adder does the rounding. */
    uint32_t subnormal = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    uint32_t special = rest > 0x7f800000 ? 0x7e00 | (rest >> 13 & 0x3ff) : 0x7c00;
    return (uint16_t)(sign | (rest >= 143u << 23 ? special : rest >= 113u << 23 ? normal : subnormal));
}

#endif
