"""The C source of the kernels in cpu.py. It is Python text, so that a log holds it with the rest of the package."""

SOURCE = r"""
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The logits, the weights and their gradients are stored as `real`. All arithmetic is in float32.
typedef union { float value; uint32_t bits; } float_bits;
#if BFLOAT16
typedef uint16_t real;
static inline float widened(real x) { return (float_bits){.bits = (uint32_t)x << 16}.value; }
static inline real rounded(float x) {  // to the nearest, and to even
    uint32_t bits = (float_bits){x}.bits;
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
static inline float widened(real x) { return x; }
static inline real rounded(float x) { return x; }
#endif

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
#define AT(pointer) (*(vector *)(pointer))

static inline long padded(long count) { return (count + 15) / 16 * 16; }

static inline float sum_of(vector x) {
    float total = 0;
    #pragma omp simd reduction(+ : total)
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

// The larger of each pair. A NaN in x stays.
static inline vector at_least(vector x, vector least) {
    integers below = x < least;
    return (vector)((below & (integers)least) | (~below & (integers)x));
}

// exp(x) = 2^n exp(r), to 3e-7 of its value, for x up to 88. Below -50 it is that of -50.
static inline vector exponential(vector x) {
    x = at_least(x, (vector){0} - 50);  // or products with it would be slow, denormal numbers
    vector shifted = x * 1.442695041f + 0x1.8p23f;  // the addition rounds, and leaves n in the lowest bits
    vector n = shifted - 0x1.8p23f;
    vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vector series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return series * (vector)(((integers)shifted + 127) << 23);
}

// As loss.py's function of this name, or its total_odds without `overwrite`. `columns` is a multiple of 16.
void softmax_slopes(real *logits, const float *stands_for, float *totals, long rows, long columns, long overwrite,
                    double cap, double cap_shift, double cap_width) {
    float steepness = 1 / cap_width, shift = cap_shift, height = cap;
    #pragma omp parallel for
    for (long t = 0; t < rows; t++) {
        vector total = {0};
        for (long start = 0; start < columns; start += 256) {  // in short loops, the processor overlaps more
            real *stored = logits + t * columns + start;
            long count = columns - start < 256 ? columns - start : 256;
            float x[256];
            for (long v = 0; v < count; v++) x[v] = (widened(stored[v]) + shift) * steepness;
            for (long v = 0; v < count; v += LANES)
                AT(x + v) = 1 / (1 + exponential(-at_least(AT(x + v), (vector){0} - 80)));
            for (long v = 0; v < count; v += LANES) {
                vector s = AT(x + v), odds = exponential(height * (s - 0.5f)) * AT(stands_for + start + v);
                total += odds;
                AT(x + v) = odds * s * (1 - s);
            }
            for (long v = 0; v < count * overwrite; v++) stored[v] = rounded(x[v]);
        }
        totals[t] = sum_of(total);
    }
}

// The script's adam_step. `numbers` is (5, rows): each row's beta1, beta2, step size, decay and gradient scale.
void adam(real *weights, const real *grads, float *means, float *variances, const float *numbers,
          long rows, long width) {
    #pragma omp parallel for if (rows * width > 32768)
    for (long row = 0; row < rows; row++) {
        float beta1 = numbers[row], beta2 = numbers[rows + row], step = numbers[2 * rows + row];
        float decay = numbers[3 * rows + row], scale = numbers[4 * rows + row];
        #pragma omp simd
        for (long i = row * width; i < (row + 1) * width; i++) {
            float grad = scale * widened(grads[i]), weight = widened(weights[i]);
            float mean = means[i] + (1 - beta1) * (grad - means[i]);
            float variance = variances[i] + (1 - beta2) * (grad * grad - variances[i]);
            means[i] = fabsf(mean) < 1e-30f ? 0 : mean;  // an unread row would decay into slow, denormal numbers
            variances[i] = variance < 1e-30f ? 0 : variance;
            float update = step * mean / (sqrtf(variance) + 1e-10f);
            weights[i] = rounded(weight - update - (update * weight > 0 ? decay * weight : 0));
        }
    }
}

// Attention and the copy pointer take one query at a time, with the `count` keys in its reach. Widths are multiples of
// 16, and a matrix by columns has 64 more at its end, so that these loops need no tails.

// out[j] = x . column j
static inline void dots(float *out, const float *x, const float *columns, long stride, long width, long count) {
    for (long j = 0; j < padded(count); j += 4 * LANES) {
        vector sums[4] = {0};
        for (long c = 0; c < width; c++)
            for (int part = 0; part < 4; part++) sums[part] += x[c] * AT(columns + c * stride + j + part * LANES);
        memcpy(out + j, sums, sizeof sums);
    }
}

// out = the sum over j of weights[j] * row j
static inline void weighted_sum(float *out, const float *weights, const float *rows, long width, long count) {
    for (long c = 0; c < width; c += LANES) {
        vector sums[4] = {0};  // four, so that no addition waits for the last
        long j = 0;
        for (; j + 4 <= count; j += 4)
            for (int part = 0; part < 4; part++) sums[part] += weights[j + part] * AT(rows + (j + part) * width + c);
        for (; j < count; j++) sums[0] += weights[j] * AT(rows + j * width + c);
        AT(out + c) = sums[0] + sums[1] + sums[2] + sums[3];
    }
}

// row j += weights[j] * x
static inline void add_to_rows(float *rows, const float *weights, const float *x, long width, long count) {
    for (long c = 0; c < width; c += LANES) {
        vector part = AT(x + c);
        for (long j = 0; j < count; j++) AT(rows + j * width + c) += weights[j] * part;
    }
}

// Scores -> their softmax, in which one more score takes part: the sink's. Returns the sink's weight.
static inline float softmax(float *scores, long count, float sink) {
    for (long j = count; j < padded(count); j++) scores[j] = -INFINITY;
    float top = sink;
    #pragma omp simd reduction(max : top)
    for (long j = 0; j < padded(count); j++) top = scores[j] > top ? scores[j] : top;
    vector total = {0};
    for (long j = 0; j < padded(count); j += LANES) total += AT(scores + j) = exponential(AT(scores + j) - top);
    float on_sink = sink == -INFINITY ? 0 : expf(sink - top), inverse = 1 / (sum_of(total) + on_sink);
    for (long j = 0; j < padded(count); j += LANES) AT(scores + j) *= inverse;
    return on_sink * inverse;
}

// Kernels.attention. q, k, v and y are (H, T, width), and k_columns and v_columns are (H, width, T + 64).
// Given y_grad it is the backward pass, which adds to the zeros in k_grad and v_grad.
void attention(const float *q, const float *k, const float *v, const float *k_columns, const float *v_columns, float *y,
               const float *y_grad, float *q_grad, float *k_grad, float *v_grad, const int32_t *cu_seqlens,
               long documents, long heads, long length, long width, long window) {
    #pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < documents * heads; task++) {
        long head = task % heads, start = cu_seqlens[task / heads], end = cu_seqlens[task / heads + 1];
        long stride = length + 64, room = end - start + 64;
        float *weights = malloc(2 * room * sizeof(float)), *slopes = weights + room;
        for (long t = start; t < end; t++) {
            long first = t - window > start ? t - window : start, count = t + 1 - first;
            long query = (head * length + t) * width, keys = (head * length + first) * width;
            long columns = head * width * stride + first;
            dots(weights, q + query, k_columns + columns, stride, width, count);
            softmax(weights, count, -INFINITY);
            if (!y_grad) {
                weighted_sum(y + query, weights, v + keys, width, count);
                continue;
            }
            float mean = 0;
            #pragma omp simd reduction(+ : mean)
            for (long c = 0; c < width; c++) mean += y_grad[query + c] * y[query + c];
            dots(slopes, y_grad + query, v_columns + columns, stride, width, count);
            for (long j = 0; j < padded(count); j++) slopes[j] = weights[j] * (slopes[j] - mean);
            weighted_sum(q_grad + query, slopes, k + keys, width, count);
            add_to_rows(k_grad + keys, slopes, q + query, width, count);
            add_to_rows(v_grad + keys, weights, y_grad + query, width, count);
        }
        free(weights);
    }
}

// Kernels.copy_mass, with the scale in q. q and k are (T, width), and mass is (T, 2).
// Given mass_grad it is the backward pass, which adds to the zeros in k_grad.
void pointer(const float *q, const float *k, const float *k_columns, const float *sink_scores, const int32_t *tokens,
             const int32_t *next_tokens, const int32_t *earliest, float *mass, const float *mass_grad, float *q_grad,
             float *k_grad, float *sink_grad, const int32_t *cu_seqlens, long documents, long length, long width) {
    #pragma omp parallel for schedule(dynamic)
    for (long document = 0; document < documents; document++) {
        long start = cu_seqlens[document], end = cu_seqlens[document + 1];
        float *weights = malloc((end - start + 64) * sizeof(float));
        for (long t = start; t < end; t++) {
            long first = earliest[t], count = t - first;
            const int32_t *seen = tokens + first, next = next_tokens[t];
            dots(weights, q + t * width, k_columns + first, length + 64, width, count);
            float sink = softmax(weights, count, sink_scores[t]);
            if (!mass_grad) {
                float copied = 0;
                #pragma omp simd reduction(+ : copied)
                for (long j = 0; j < count; j++) copied += (seen[j] == next) * weights[j];
                mass[2 * t] = copied;
                mass[2 * t + 1] = sink;
                continue;
            }
            float by_copied = mass_grad[2 * t], by_sink = mass_grad[2 * t + 1];
            float mean = by_copied * mass[2 * t] + by_sink * sink;
            for (long j = 0; j < count; j++) weights[j] *= (seen[j] == next) * by_copied - mean;
            sink_grad[t] = sink * (by_sink - mean);
            weighted_sum(q_grad + t * width, weights, k + first * width, width, count);
            add_to_rows(k_grad + first * width, weights, q + t * width, width, count);
        }
        free(weights);
    }
}
"""
