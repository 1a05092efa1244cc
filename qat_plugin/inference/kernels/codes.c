/* What happens to uint8 codes between products, each in one pass over dense memory. compiled.py calls this.
 *
 * Codes equal those of reference.py bit for bit, so this must be built without fast-math or fused multiply-adds.
 */
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __AVX512BW__
#pragma GCC target("prefer-vector-width=512")
#endif

#include "native.h"

/* At 1.5 * 2^23 floats are one apart, so the sum rounds half to even and has the integer in its lowest bits. */
INLINE uint8_t code(float steps, int zero_point, int low, int high) {
    float floor = low - zero_point, ceiling = high - zero_point;
    steps = steps < floor ? floor : steps;
    steps = (steps > ceiling ? ceiling : steps) + 12582912.0f;
    int32_t bits;
    memcpy(&bits, &steps, 4);
    return (uint8_t)(bits + zero_point);
}

/* No code stands for NaN, so meeting one sets `found_nan`, which the threads share. */
INLINE void codes_of(const float *restrict x, uint8_t *restrict y, int64_t n, float scale, int zero_point, int low,
                     int high, int *found_nan) {
    int found = 0;
    for (int64_t i = 0; i < n; i++) {
        found |= x[i] != x[i];
        y[i] = code(x[i] / scale, zero_point, low, high);
    }
    if (found) __atomic_store_n(found_nan, 1, __ATOMIC_RELAXED);
}

/* This and the next return whether `x` holds NaN. */
int quantize(const float *x, uint8_t *y, int64_t n, float scale, int zero_point, int low, int high, int threads) {
    int found_nan = 0;
    PARALLEL
    for (int64_t start = 0; start < n; start += CHUNK)
        codes_of(x + start, y + start, least(CHUNK, n - start), scale, zero_point, low, high, &found_nan);
    return found_nan;
}

/* From three planes of `pixels` for each image, to the channels-last layout that convolutions read. */
int quantize_images(const float *restrict x, uint8_t *restrict y, int64_t n, int64_t pixels, float scale,
                    int zero_point, int low, int high, int threads) {
    int found_nan = 0;
    int64_t chunks = (pixels + CHUNK - 1) / CHUNK;
    PARALLEL
    for (int64_t task = 0; task < n / 3 / pixels * chunks; task++) {
        int64_t image = task / chunks * 3 * pixels, start = task % chunks * CHUNK;
        int64_t size = least(CHUNK, pixels - start);
        uint8_t planes[3][CHUNK], *to = y + image + 3 * start;
        for (int plane = 0; plane < 3; plane++)
            codes_of(x + image + plane * pixels + start, planes[plane], size, scale, zero_point, low, high, &found_nan);
        for (int64_t i = 0; i < size; i++)
            to[3 * i] = planes[0][i], to[3 * i + 1] = planes[1][i], to[3 * i + 2] = planes[2][i];
    }
    return found_nan;
}

void add(const uint8_t *a, const uint8_t *b, uint8_t *restrict y, int64_t n, float a_scale, int a_zero_point,
         float b_scale, int b_zero_point, float scale, int zero_point, int low, int high, int threads) {
    PARALLEL
    for (int64_t start = 0; start < n; start += CHUNK)
        for (int64_t i = start, end = least(start + CHUNK, n); i < end; i++) {
            float sum = (float)(a[i] - a_zero_point) * a_scale + (float)(b[i] - b_zero_point) * b_scale;
            y[i] = code(sum / scale, zero_point, low, high);
        }
}

/* No compiler vectorizes a table of bytes, so x86 shuffles it 16 entries at a time. */
void look_up(const uint8_t *restrict x, const uint8_t *restrict table, uint8_t *restrict y, int64_t n,
             int threads) {
    PARALLEL
    for (int64_t start = 0; start < n; start += CHUNK) {
        int64_t i = start, end = least(start + CHUNK, n);
#if defined __AVX512BW__
        __m512i pairs[4];
        memcpy(pairs, table, 256);
        for (; i + 32 <= end; i += 32) { /* two entries to a word, of which the lowest bit picks one */
            __m512i codes = _mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)(x + i)));
            __m512i word = _mm512_srli_epi16(codes, 1);
            __m512i pair = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(codes, _mm512_set1_epi16(128)),
                                                   _mm512_permutex2var_epi16(pairs[0], word, pairs[1]),
                                                   _mm512_permutex2var_epi16(pairs[2], word, pairs[3]));
            pair = _mm512_mask_srli_epi16(pair, _mm512_test_epi16_mask(codes, _mm512_set1_epi16(1)), pair, 8);
            _mm256_storeu_si256((void *)(y + i), _mm512_cvtepi16_epi8(pair));
        }
#elif defined __AVX2__
        for (; i + 32 <= end; i += 32) { /* an index from 128 up gives zero */
            __m256i codes = _mm256_loadu_si256((const void *)(x + i)), found = _mm256_setzero_si256();
            for (int part = 0; part < 256; part += 16) {
                __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + part)));
                __m256i index = _mm256_adds_epu8(codes ^ _mm256_set1_epi8(part), _mm256_set1_epi8(112));
                found |= _mm256_shuffle_epi8(entries, index);
            }
            _mm256_storeu_si256((void *)(y + i), found);
        }
#endif
        for (; i < end; i++) y[i] = table[x[i]];
    }
}

INLINE void floats_of(const uint8_t *restrict x, const float *restrict table, float *restrict y, int64_t n) {
    int64_t i = 0;
#ifdef __AVX512BW__
    for (; i + 16 <= n; i += 16) { /* faster than a gather */
        __m512i codes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(x + i)));
        __m512 found[8];
        for (int part = 0; part < 8; part++)
            found[part] = _mm512_permutex2var_ps(_mm512_loadu_ps(table + 32 * part), codes,
                                                 _mm512_loadu_ps(table + 32 * part + 16));
        for (int left = 4, bit = 32; left; left /= 2, bit *= 2)
            for (int part = 0; part < left; part++)
                found[part] = _mm512_mask_blend_ps(_mm512_test_epi32_mask(codes, _mm512_set1_epi32(bit)),
                                                   found[2 * part], found[2 * part + 1]);
        _mm512_storeu_ps(y + i, found[0]);
    }
#endif
    for (; i < n; i++) y[i] = table[x[i]];
}

void look_up_floats(const uint8_t *x, const float *table, float *y, int64_t n, int threads) {
    PARALLEL
    for (int64_t start = 0; start < n; start += CHUNK) floats_of(x + start, table, y + start, least(CHUNK, n - start));
}

/* The mean over each channels-last image. Float32 sums only short runs of pixels, so large images lose nothing. */
void average(const uint8_t *x, const float *table, float *y, int64_t n, int64_t pixels, int64_t channels,
             int threads) {
    enum { WIDTH = 32, RUN = 64 };
    int64_t parts = (channels + WIDTH - 1) / WIDTH;
    PARALLEL
    for (int64_t task = 0; task < n / pixels / channels * parts; task++) {
        int64_t image = task / parts, channel = task % parts * WIDTH, size = least(WIDTH, channels - channel);
        double totals[WIDTH] = {0};
        for (int64_t start = 0; start < pixels; start += RUN) {
            float sums[WIDTH] = {0}, values[WIDTH] = {0};
            for (int64_t pixel = start; pixel < least(start + RUN, pixels); pixel++) {
                int64_t at = (image * pixels + pixel) * channels + channel;
                if (at + WIDTH <= n) floats_of(x + at, table, values, WIDTH); /* what is beyond `size` is dropped */
                else floats_of(x + at, table, values, size);
                for (int i = 0; i < WIDTH; i++) sums[i] += values[i];
            }
            for (int i = 0; i < WIDTH; i++) totals[i] += sums[i];
        }
        for (int64_t i = 0; i < size; i++) y[image * channels + channel + i] = totals[i] / pixels;
    }
}

/* Channels-last images, times one gate for each image and channel. */
void gate(const uint8_t *x, const float *table, const float *gates, uint8_t *restrict y, int64_t n, int64_t pixels,
          int64_t channels, float scale, int zero_point, int low, int high, int threads) {
    int64_t length = pixels * channels, chunks = (length + CHUNK - 1) / CHUNK;
    PARALLEL
    for (int64_t task = 0; task < n / length * chunks; task++) {
        int64_t image = task / chunks, start = task % chunks * CHUNK, size = least(CHUNK, length - start);
        float values[CHUNK];
        floats_of(x + image * length + start, table, values, size);
        for (int64_t done = 0, channel = start % channels; done < size; done += channels - channel, channel = 0)
            for (int64_t i = 0, count = least(channels - channel, size - done); i < count; i++)
                values[done + i] *= gates[image * channels + channel + i];
        for (int64_t i = 0; i < size; i++)
            y[image * length + start + i] = code(values[i] / scale, zero_point, low, high);
    }
}

/* Each row's own range, widened to hold zero, gives its scale and zero point. Codes run from `min` to `max`,
 * and are written with `offset` added.
 */
void quantize_rows(const float *restrict x, uint8_t *restrict y, float *scales, float *zero_points, int64_t n,
                   int64_t width, int min, int max, int offset, float min_scale, int threads) {
    PARALLEL
    for (int64_t row = 0; row < n / width; row++) {
        const float *from = x + row * width;
        Extremes found = extremes(from, width);
        float low = as_float(found.negative), high = as_float(found.positive);
        float scale = (high - low) / (max - min);
        scales[row] = scale = scale < min_scale ? min_scale : scale;
        int zero_point = code(min - low / scale, offset, min + offset, max + offset);
        zero_points[row] = zero_point;
        for (int64_t i = 0; i < width; i++)
            y[row * width + i] = code(from[i] / scale, zero_point, min + offset, max + offset);
    }
}

/* Turns the products of such rows' raw codes into real values, in place. */
void rescale_rows(float *restrict y, const float *scales, const float *zero_points, const float *weight_sums,
                  const float *bias, int64_t n, int64_t width, int threads) {
    PARALLEL
    for (int64_t row = 0; row < n / width; row++) {
        float *to = y + row * width, scale = scales[row], zero_point = zero_points[row];
        for (int64_t i = 0; i < width; i++)
            to[i] = (to[i] - zero_point * weight_sums[i]) * scale + (bias ? bias[i] : 0);
    }
}
