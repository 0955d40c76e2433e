// Maths, wide loads and reductions, built on the target's primitives.
#pragma once

constexpr float infinity = __builtin_inff();
constexpr float log2_e = 1.4426950408889634f;
constexpr float ln_2 = 0.6931471805599453f;

template <class T> DEVICE constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T max(T a, T b) { return a < b ? b : a; }
DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }
template <class T> DEVICE constexpr T clamp(T value, T low, T high) { return min(max(value, low), high); }
template <class T> DEVICE constexpr T ceil_div(T value, T divisor) { return (value + divisor - 1) / divisor; }

// CDNA has only 64 KiB of LDS for a whole compute unit. To keep two waves on each SIMD, a block there must either have
// eight waves or take at most half of that LDS.
constexpr bool has_little_lds = wave_size == 64;

DEVICE float uniform_float(float value) { return bits_as<float>(uniform(bits_as<int>(value))); }
DEVICE int lane_index() { return u32(thread_index()) % wave_size; }

// Marks a rarely taken branch, which the compiler would otherwise turn into selections that always run.
DEVICE void keep_branch() { asm volatile(""); }

// No load moves across this, on any target. The whole wave must call it.
DEVICE void keep_loads_in_order() { wave_barrier(), keep_order(); }

DEVICE float fast_exp(float x) { return fast_exp2(x * log2_e); }
DEVICE float fast_log(float x) { return fast_log2(x) * ln_2; }

// An exponential that overflows gives exactly 1. Near zero, where the quotient cancels, a series takes over.
DEVICE float fast_tanh(float x) {
  float square = x * x;
  float near_zero = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  float elsewhere = 1 - 2 * fast_rcp(fast_exp2(2 * log2_e * x) + 1);
  return square < 0.04f ? near_zero : elsewhere;
}

template <class To, class From, int count> DEVICE Vec<To, count> convert(Vec<From, count> values) {
  return __builtin_convertvector(values, Vec<To, count>);
}

// `count` consecutive elements, which one access loads or stores. The address must be a multiple of their size, or of
// 16 if that is less.
template <class T, int count> struct alignas(min<int>(16, count * sizeof(T))) Packet {
  Vec<T, count> values __attribute__((packed));
};
template <int count, class T> DEVICE Vec<T, count> load(const T *from) {
  return reinterpret_cast<const Packet<T, count> *>(from)->values;
}
template <int count, class T> DEVICE void store(T *to, Vec<T, count> values) {
  reinterpret_cast<Packet<T, count> *>(to)->values = values;
}
template <int count, class T> DEVICE Vec<float, count> load_floats(const T *from) {
  return convert<float>(load<count>(from));
}
template <int count, class T> DEVICE void store_floats(T *to, Vec<float, count> values) {
  store<count>(to, convert<T>(values));
}
// Raw words, for data that is only moved: the compiler would unpack and repack 16-bit floats.
template <int count> DEVICE Vec<u32, count> load_words(const void *from) {
  return load<count>(static_cast<const u32 *>(from));
}
template <int count> DEVICE void store_words(void *to, Vec<u32, count> words) {
  store<count>(static_cast<u32 *>(to), words);
}

// Every lane of the wave must call this, and each of the reductions below.
template <int mask, class T> DEVICE T shuffle_xor(T value) {
  return bits_as<T>(shuffle_xor_bits<mask>(bits_as<u32>(value)));
}

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// Combines the lanes whose indices differ only in the bits from `first` up to but excluding `end`; all get the result.
template <int first, int end, class T, class Combine> DEVICE T reduce_lanes(T value, Combine combine) {
  if constexpr (first < end) return reduce_lanes<2 * first, end>(combine(value, shuffle_xor<first>(value)), combine);
  return value;
}

template <class T, class Combine> DEVICE T reduce_wave(T value, Combine combine) {
  return reduce_lanes<1, wave_size>(value, combine);
}

// Combines one value from every thread of the block, in a fixed order; all get the result. Lives in LDS.
template <int threads> struct BlockReduction {
  float of_wave[threads / wave_size];

  template <class Combine> DEVICE float operator()(float value, Combine combine) {
    value = reduce_wave(value, combine);
    if (lane_index() == 0) of_wave[wave_index()] = value;
    barrier();
    value = of_wave[0];
    UNROLL
    for (int wave = 1; wave < threads / wave_size; wave++) value = combine(value, of_wave[wave]);
    barrier(); // The next call overwrites what slower waves are still reading.
    return value;
  }
};
