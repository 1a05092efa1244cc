/* What happens to uint8 codes between products, each in one pass over dense memory. compiled.py calls this.
 *
 * Codes equal those of reference.py bit for bit, so this must be built without fast-math or fused multiply-adds.
 */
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

void quantize(const float *restrict x, uint8_t *restrict y, int64_t n, float scale, int zero_point, int low,
              int high, int threads) {
    PARALLEL
    for (int64_t start = 0; start < n; start += CHUNK)
        for (int64_t i = start, end = least(start + CHUNK, n); i < end; i++)
            y[i] = code(x[i] / scale, zero_point, low, high);
}

/* From three planes of `pixels` for each image, to the channels-last layout that convolutions read. */
void quantize_images(const float *restrict x, uint8_t *restrict y, int64_t n, int64_t pixels, float scale,
                     int zero_point, int low, int high, int threads) {
    int64_t chunks = (pixels + CHUNK - 1) / CHUNK;
    PARALLEL
    for (int64_t task = 0; task < n / 3 / pixels * chunks; task++) {
        int64_t image = task / chunks * 3 * pixels, start = task % chunks * CHUNK;
        int64_t size = least(CHUNK, pixels - start);
        uint8_t planes[3][CHUNK], *to = y + image + 3 * start;
        for (int plane = 0; plane < 3; plane++)
            for (int64_t i = 0; i < size; i++)
                planes[plane][i] = code(x[image + plane * pixels + start + i] / scale, zero_point, low, high);
        for (int64_t i = 0; i < size; i++)
            to[3 * i] = planes[0][i], to[3 * i + 1] = planes[1][i], to[3 * i + 2] = planes[2][i];
    }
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
