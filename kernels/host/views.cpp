// CPU versions of the crop in `crop.py` and of the colour augmentations in `color_reference.py`.
//
// Views are processed one at a time, so that each stays in the cache from its first pass to its
// last. The compiler vectorises the inner loops. There are no threads, because the loader's worker
// processes already run in parallel.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <vector>

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using Four = int32_t __attribute__((vector_size(16), aligned(4), may_alias));

inline float clamp(float value, float high) {
    value = value < 0 ? 0 : value;
    return value > high ? high : value;
}

inline uint8_t to_pixel(float value) { return int(clamp(value, 255) + 0.5f); }

// A resizing filter along one axis. For each output pixel, it holds the first input pixel to read
// and the weights of the `taps` inputs from there on.
//
// The weights are in torch's fixed-point format, and each pass rounds to bytes as torch does. So
// the crops equal torch's bit for bit, and do not depend on whether a compiler is available.
struct Filter {
    int taps, shift = 0;
    Ints first, weights;

    Filter(int extent, int size, bool bicubic) : first(size) {
        double scale = double(extent) / size, stretch = std::max(scale, 1.0);
        double reach = stretch * (bicubic ? 2 : 1);
        taps = std::min<int>(ceil(2 * reach), extent);
        std::vector<double> exact(size_t(size) * taps);
        for (int out = 0; out < size; out++) {
            double centre = (out + 0.5) * scale, *own = &exact[size_t(out) * taps], total = 0;
            first[out] = std::clamp<int>(floor(centre - reach + 0.5), 0, extent - taps);
            for (int tap = 0; tap < taps; tap++)
                total += own[tap] = weight(fabs(first[out] + tap - centre + 0.5) / stretch, bicubic);
            for (int tap = 0; tap < taps; tap++) own[tap] /= total;
        }
        double largest = *std::max_element(exact.begin(), exact.end());
        while (shift < 22 && int(0.5 + largest * (2 << shift)) < 1 << 15) shift++;
        weights.resize(exact.size());
        for (size_t i = 0; i < exact.size(); i++)
            weights[i] = exact[i] * (1 << shift) + copysign(0.5, exact[i]);
    }

    static double weight(double d, bool bicubic) {
        if (!bicubic) return std::max(1 - d, 0.0);
        if (d < 1) return (1.5 * d - 2.5) * d * d + 1;
        return d < 2 ? ((2.5 - 0.5 * d) * d - 4) * d + 2 : 0;
    }

    void round(const int32_t *__restrict sums, int64_t length, uint8_t *__restrict pixels) const {
        int bits = shift, half = 1 << (bits - 1);
        for (int64_t i = 0; i < length; i++) pixels[i] = std::clamp((sums[i] + half) >> bits, 0, 255);
    }

    // Resize one row horizontally into `sums`, and reverse it if `flip` is set.
    //
    // A pixel's channels are processed four at a time, and a later store overwrites any surplus
    // ones. A non-zero FIXED gives the number of taps at compile time, so that the compiler unrolls
    // them.
    template <int FIXED>
    void along_row(const int32_t *row, int64_t channels, bool flip, int32_t *sums) const {
        int count = FIXED ? FIXED : taps, size = first.size();
        const int32_t *all = weights.data(), *starts = first.data();
        for (int column = 0; column < size; column++, sums += channels) {
            int x = flip ? size - 1 - column : column;
            for (int64_t c = 0; c < channels; c += 4) {
                const int32_t *at = row + starts[x] * channels + c;
                Four sum = {};
                for (int tap = 0; tap < count; tap++)
                    sum += all[x * count + tap] * *reinterpret_cast<const Four *>(at + tap * channels);
                *reinterpret_cast<Four *>(sums + c) = sum;
            }
        }
    }
};

enum Op { NONE, BRIGHTNESS, CONTRAST, SATURATION, HUE };
constexpr int SLOTS = 5, SIGMA = 2 * SLOTS, SOLARIZE = SIGMA + 1, PROGRAM_LENGTH = SOLARIZE + 1;

// One view, stored as a plane of floats for each channel.
struct Planes {
    int64_t height, width, channels, pixels = height * width;
    Floats values = Floats(channels * pixels), scratch = Floats(pixels), line;

    float *plane(int64_t channel) { return &values[channel * pixels]; }

    // Write each pixel's grey value to `scratch`: the luma for RGB, and otherwise the channels'
    // mean.
    void take_grey() {
        const float luma[] = {0.299f, 0.587f, 0.114f};
        float *__restrict grey = scratch.data();
        std::fill_n(grey, pixels, 0);
        for (int64_t c = 0; c < channels; c++) {
            float share = channels == 3 ? luma[c] : 1.0f / channels, *own = plane(c);
            for (int64_t i = 0; i < pixels; i++) grey[i] += share * own[i];
        }
    }

    float mean_grey() {
        take_grey();
        double total = 0;
        for (int64_t y = 0; y < height; y++) {
            float of_row = 0, *row = &scratch[y * width];
#pragma omp simd reduction(+ : of_row)
            for (int64_t x = 0; x < width; x++) of_row += row[x];
            total += of_row;
        }
        return total / pixels;
    }

    // Set each value to amount * value + (1 - amount) * anchor(pixel). The anchor is black for
    // brightness, the view's mean grey for contrast, and the pixel's own grey for saturation.
    template <class Anchor>
    void blend(float amount, Anchor anchor) {
        for (int64_t c = 0; c < channels; c++) {
            float *own = plane(c);
#pragma omp simd
            for (int64_t i = 0; i < pixels; i++)
                own[i] = clamp(amount * own[i] + (1 - amount) * anchor(i), 255);
        }
    }

    // Rotate the HSV hue by `amount` full turns, keeping each pixel's largest and smallest values.
    void turn_hue(float amount) {
        auto fade = [](float turns) { return clamp(6 * fabsf(turns - rintf(turns)) - 1, 1); };
        float *reds = plane(0), *greens = plane(1), *blues = plane(2);
#pragma omp simd
        for (int64_t i = 0; i < pixels; i++) {
            float red = reds[i], green = greens[i], blue = blues[i];
            float high = red > green ? red : green, low = red < green ? red : green;
            high = high > blue ? high : blue, low = low < blue ? low : blue;
            float chroma = high - low;
            float from_red = (chroma + green + blue - red - low) / (6 * (chroma + 1e-6f));
            float hue = copysignf(from_red, green - blue) + amount;
            reds[i] = high - chroma * fade(hue);
            greens[i] = high - chroma * fade(hue - 1.0f / 3);
            blues[i] = high - chroma * fade(hue - 2.0f / 3);
        }
    }

    static int64_t reflected(int64_t at, int64_t size) {
        return std::max<int64_t>(size - 1 - llabs(size - 1 - llabs(at)), 0);
    }

    void blur(float sigma) {
        int radius = ceilf(3 * sigma);
        Floats taps(radius + 1);
        float total = 0;
        for (int d = -radius; d <= radius; d++)
            total += taps[abs(d)] = expf(-0.5f * d * d / (sigma * sigma));
        for (float &tap : taps) tap /= total;
        // `neighbours(d)` is the row that lies d steps away, along either axis.
        auto convolve = [&](float *__restrict row, auto neighbours) {
            const float *centre = neighbours(0);
            for (int64_t x = 0; x < width; x++) row[x] = taps[0] * centre[x];
            for (int d = 1; d <= radius; d++) {
                const float *before = neighbours(-d), *after = neighbours(d), tap = taps[d];
                for (int64_t x = 0; x < width; x++) row[x] += tap * (before[x] + after[x]);
            }
        };
        line.resize(width + 2 * radius);
        float *middle = &line[radius];
        for (int64_t c = 0; c < channels; c++) {
            std::copy_n(plane(c), pixels, scratch.data());
            for (int64_t y = 0; y < height; y++) {
                convolve(middle, [&](int d) { return &scratch[reflected(y + d, height) * width]; });
                for (int d = 1; d <= radius; d++) {
                    middle[-d] = middle[reflected(-d, width)];
                    middle[width - 1 + d] = middle[reflected(width - 1 + d, width)];
                }
                convolve(plane(c) + y * width, [&](int d) { return middle + d; });
            }
        }
    }

    void run(const float *program) {
        for (int slot = 0; slot < SLOTS; slot++) {
            float amount = program[SLOTS + slot], *grey = scratch.data();
            switch (int(program[slot])) {
                case BRIGHTNESS: blend(amount, [](int64_t) { return 0.0f; }); break;
                case CONTRAST: blend(amount, [mean = mean_grey()](int64_t) { return mean; }); break;
                case SATURATION: take_grey(), blend(amount, [=](int64_t i) { return grey[i]; }); break;
                case HUE: if (channels == 3) turn_hue(amount);
            }
        }
        if (program[SIGMA] > 0) blur(program[SIGMA]);
        if (program[SOLARIZE] > 0)
            for (float &value : values) value = std::min(value, 255 - value);
    }
};

// Apply a colour program to one view, reading interleaved pixels from `source` and writing them to
// `target`. A non-zero FIXED gives the number of channels at compile time, so that the compiler
// vectorises their interleaving.
template <int FIXED>
void recolor_view(Planes &view, const uint8_t *__restrict source, const float *program, uint8_t *__restrict target) {
    int64_t channels = FIXED ? FIXED : view.channels, pixels = view.pixels;
    float *values = view.values.data();
#pragma omp simd
    for (int64_t i = 0; i < pixels; i++)
        for (int64_t c = 0; c < channels; c++) values[c * pixels + i] = source[i * channels + c];
    view.run(program);
#pragma omp simd
    for (int64_t i = 0; i < pixels; i++)
        for (int64_t c = 0; c < channels; c++) target[i * channels + c] = to_pixel(values[c * pixels + i]);
}

}  // namespace

// Crop, resize and flip one view for each row of `windows`, which is [views, 7] as in `crop.py`.
// `result` is [views, size, size, channels].
extern "C" void crop(
    const uint8_t *pixels, const int64_t *windows, uint8_t *result, int64_t views, int64_t size,
    int64_t channels, int64_t bicubic
) {
    int64_t length = size * channels;
    // Both have room for the surplus channels that `along_row` touches at the last pixel.
    Ints widened, totals(length + 4);
    std::vector<uint8_t> narrowed;
    for (const int64_t *window = windows; window < windows + 7 * views; window += 7) {
        int64_t channel_stride = window[1], row_stride = window[2], column_stride = window[3];
        int64_t height = window[4], width = window[5], values = width * channels;
        Filter down(height, size, bicubic), across(width, size, bicubic);
        auto along_row = across.taps == 2   ? &Filter::along_row<2>
                         : across.taps == 3 ? &Filter::along_row<3>
                         : across.taps == 4 ? &Filter::along_row<4>
                                            : &Filter::along_row<0>;
        widened.resize(values + 4), narrowed.resize(height * length);
        int32_t *row = widened.data(), *sums = totals.data();
        for (int64_t y = 0; y < height; y++) {
            const uint8_t *source = pixels + window[0] + y * row_stride;
            if (channel_stride == 1 && column_stride == channels)
                std::copy_n(source, values, row);
            else
                for (int64_t i = 0; i < values; i++)
                    row[i] = source[i / channels * column_stride + i % channels * channel_stride];
            (across.*along_row)(row, channels, window[6], sums);
            across.round(sums, length, &narrowed[y * length]);
        }
        for (int64_t y = 0; y < size; y++, result += length) {
            std::fill_n(sums, length, 0);
            for (int tap = 0; tap < down.taps; tap++) {
                const uint8_t *source = &narrowed[(down.first[y] + tap) * length];
                int16_t weight = down.weights[y * down.taps + tap];
#pragma omp simd
                for (int64_t i = 0; i < length; i++) sums[i] += weight * source[i];
            }
            down.round(sums, length, result);
        }
    }
}

// Apply each view's colour program. `images` and `result` are [views, height, width, channels].
extern "C" void color(
    const uint8_t *images, const float *programs, uint8_t *result, int64_t views, int64_t height,
    int64_t width, int64_t channels
) {
    Planes planes{height, width, channels};
    auto recolor = channels == 3 ? recolor_view<3> : recolor_view<0>;
    for (int64_t view = 0; view < views; view++) {
        int64_t start = view * height * width * channels;
        recolor(planes, images + start, programs + view * PROGRAM_LENGTH, result + start);
    }
}
