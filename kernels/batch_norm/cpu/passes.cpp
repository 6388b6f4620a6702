// Grouped BatchNorm, the shortcut and the ReLU on a CPU: two passes forward and two backward.
//
// An activation is [groups, rows, channels], where a group is a BatchNorm group and a row is one
// pixel of one sample. A group's second pass follows its first at once, while the group is still in
// the cache. The compiler vectorises the loops over channels. bf16 is used only for storage: all
// arithmetic is fp32 or wider.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <vector>

#ifdef BFLOAT16
using Stored = uint16_t;  // A bf16 number is the upper 16 bits of a float.

static inline float widen(Stored value) {
    uint32_t bits = uint32_t(value) << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

// Round a float to the nearest bf16 number, with ties to even.
static inline Stored narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    // A NaN of either sign has its payload cleared, or the rounding's carry could turn it into a
    // number.
    bits = std::min<uint32_t>(std::min<int32_t>(bits, 0x7fc00000), 0xffc00000);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
using Stored = float;
static inline float widen(Stored value) { return value; }
static inline Stored narrow(float value) { return value; }
#endif

struct Layer {
    int64_t groups, rows, channels, threads;
    double epsilon;
};

namespace {

// A zero-filled array of floats that begins on a cache line, since a SIMD vector that straddles two
// lines is slow.
class Floats {
    struct alignas(64) Line { float values[16]; };
    std::vector<Line> lines;

public:
    explicit Floats(int64_t count) : lines(count / 16 + 1) {}
    float *data() { return reinterpret_cast<float *>(lines.data()); }
    float &operator[](int64_t i) { return data()[i]; }
};

// Call `visit(at)` with the offset of each of the BN group's rows, in parallel.
template <class Visit>
void for_each_row(Layer layer, int64_t group, Visit visit) {
#pragma omp parallel for num_threads(layer.threads) firstprivate(visit)
    for (int64_t row = group * layer.rows; row < (group + 1) * layer.rows; row++)
        visit(row * layer.channels);
}

// Return two per-channel sums over the BN group's rows, as [2, channels]. The callback
// `add(at, first, second)` adds the row at offset `at` to both sums. How the rows are split and
// ordered depends only on the shape, so the result is the same for any number of threads.
template <class Add>
std::vector<double> sum_rows(Layer layer, int64_t group, Add add) {
    // The rows are split into about 64 parts for the threads to share, unless that would make a
    // part too long to sum accurately in fp32.
    int64_t length = layer.rows < 64 * 1024 ? layer.rows / 64 + 16 : 1024;
    int64_t parts = (layer.rows + length - 1) / length, width = 2 * layer.channels;
    Floats of_parts(parts * width);
#pragma omp parallel for num_threads(layer.threads) firstprivate(add)
    for (int64_t part = 0; part < parts; part++) {
        float *sums = &of_parts[part * width];
        for (int64_t row = part * length; row < (part + 1) * length && row < layer.rows; row++)
            add((group * layer.rows + row) * layer.channels, sums, sums + layer.channels);
    }
    std::vector<double> total(width);
    for (int64_t part = 0; part < parts; part++)
        for (int64_t i = 0; i < width; i++) total[i] += of_parts[part * width + i];
    return total;
}

double inverse_deviation(Layer layer, float unbiased_variance) {
    return 1 / sqrt(unbiased_variance * (layer.rows - 1.0) / layer.rows + layer.epsilon);
}

// Write the BN group's mean and unbiased variance to `moments`, and return each channel's
// weight / standard deviation.
Floats take_statistics(
    Layer layer, int64_t group, const Stored *x, const float *weight, float *moments
) {
    int64_t channels = layer.channels;
    // Values are taken relative to the first row, or a large mean would swamp the variance.
    const Stored *origin = x + group * layer.rows * channels;
    auto sums = sum_rows(layer, group, [=](int64_t at, float *sum, float *of_squares) {
#pragma omp simd
        for (int64_t c = 0; c < channels; c++) {
            float shifted = widen(x[at + c]) - widen(origin[c]);
            sum[c] += shifted;
            of_squares[c] += shifted * shifted;
        }
    });
    float *mean = moments + group * 2 * channels, *variance = mean + channels;
    Floats scale(channels);
    for (int64_t c = 0; c < channels; c++) {
        double shift = sums[c] / layer.rows, spread = sums[channels + c] - shift * sums[c];
        mean[c] = widen(origin[c]) + shift;
        variance[c] = (spread < 0 ? 0 : spread) / (layer.rows - 1);
        scale[c] = weight[c] * inverse_deviation(layer, variance[c]);
    }
    return scale;
}

}  // namespace

// Compute y = relu(bn(x) + other). The shortcut `other` may be null, and is normalised too if it
// has a weight. The moments receive each BN group's mean and unbiased variance, as
// [groups, 2, channels].
extern "C" void forward(
    Layer layer, const Stored *x, const float *weight, const float *bias, float *moments,
    const Stored *other, const float *other_weight, const float *other_bias, float *other_moments,
    Stored *y
) {
    int64_t channels = layer.channels;
    for (int64_t group = 0; group < layer.groups; group++) {
        auto scales = take_statistics(layer, group, x, weight, moments);
        const float *mean = moments + group * 2 * channels, *scale = scales.data();
        auto write = [=](auto shortcut) {
            for_each_row(layer, group, [=](int64_t at) {
#pragma omp simd
                for (int64_t c = 0; c < channels; c++) {
                    float sum = (widen(x[at + c]) - mean[c]) * scale[c] + bias[c] + shortcut(at, c);
                    y[at + c] = narrow(sum < 0 ? 0 : sum);  // This ReLU lets a NaN through.
                }
            });
        };
        if (!other) {
            write([](int64_t, int64_t) { return 0.0f; });
        } else if (!other_weight) {
            write([=](int64_t at, int64_t c) { return widen(other[at + c]); });
        } else {
            auto other_scales = take_statistics(layer, group, other, other_weight, other_moments);
            const float *other_mean = other_moments + group * 2 * channels;
            const float *other_scale = other_scales.data();
            write([=](int64_t at, int64_t c) {
                return (widen(other[at + c]) - other_mean[c]) * other_scale[c] + other_bias[c];
            });
        }
    }
}

// Compute the gradients of one BatchNorm and the ReLU after it. With
// n = (x - mean) / standard deviation, and means taken over the BN group's rows:
//
//     gated = (grad + second_grad) * (y > 0)
//     x_grad = weight / deviation * (gated - mean(gated) - n * mean(gated * n))
//     weight_grad += sum(gated * n);  bias_grad += sum(gated)
//
// `second_grad` may be null. `gated` may be the same memory as `grad` or as `x_grad`.
extern "C" void backward(
    Layer layer, const Stored *grad, const Stored *second_grad, const Stored *y, const Stored *x,
    const float *weight, const float *moments, Stored *gated, Stored *x_grad, float *weight_grad,
    float *bias_grad
) {
    int64_t channels = layer.channels;
    Floats terms(3 * channels);
    float *scale = terms.data(), *offset = scale + channels, *slope = offset + channels;
    for (int64_t group = 0; group < layer.groups; group++) {
        const float *mean = moments + group * 2 * channels, *variance = mean + channels;
        auto gate_and_sum = [=](auto arrived) {
            return sum_rows(layer, group, [=](int64_t at, float *sum, float *of_products) {
#pragma omp simd
                for (int64_t c = 0; c < channels; c++) {
                    Stored whole = arrived(at + c), passed = widen(y[at + c]) <= 0 ? 0 : whole;
                    gated[at + c] = passed;
                    sum[c] += widen(passed);
                    of_products[c] += widen(passed) * (widen(x[at + c]) - mean[c]);
                }
            });
        };
        auto one = [=](int64_t i) { return grad[i]; };
        auto both = [=](int64_t i) { return narrow(widen(grad[i]) + widen(second_grad[i])); };
        auto sums = second_grad ? gate_and_sum(both) : gate_and_sum(one);

        for (int64_t c = 0; c < channels; c++) {
            double inverse = inverse_deviation(layer, variance[c]);
            bias_grad[c] += sums[c];
            weight_grad[c] += sums[channels + c] * inverse;
            scale[c] = weight[c] * inverse;
            offset[c] = sums[c] / layer.rows;
            slope[c] = sums[channels + c] * inverse * inverse / layer.rows;
        }
        for_each_row(layer, group, [=](int64_t at) {
#pragma omp simd
            for (int64_t c = 0; c < channels; c++) {
                float correction = offset[c] + (widen(x[at + c]) - mean[c]) * slope[c];
                x_grad[at + c] = narrow(scale[c] * (widen(gated[at + c]) - correction));
            }
        });
    }
}
