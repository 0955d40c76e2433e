// One AdamW step over many parameters, in one pass:
//   m = beta1 m + (1 - beta1) g,  v = beta2 v + (1 - beta2) g^2
//   w = (1 - rate decay) w - rate m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon)
// A block takes one chunk of one parameter, and a thread 8 neighbours at a time. No LDS. The moments are padded, so
// they always move in wide accesses, even where the weights cannot.
#include "optimizer.h"

struct Moments {
  Floats first = 0, second = 0;
};

// Moments in the weight's own type.
template <class T> struct PlainState {
  T *first, *second;

  DEVICE PlainState(const Schedule &schedule, const ParameterEntry &entry, i64 start)
      : first(state_of<T>(schedule, entry, FIRST_MOMENT) + start),
        second(state_of<T>(schedule, entry, SECOND_MOMENT) + start) {}

  DEVICE Moments read(int at) const {
    return {load_floats<run_length>(first + at), load_floats<run_length>(second + at)};
  }

  DEVICE void write(int at, bool present, Moments moments, Words noise) const {
    if (!present) return;
    store<run_length>(first + at, round_randomly<T>(moments.first, first_noise(noise)));
    store<run_length>(second + at, round_randomly<T>(moments.second, second_noise(noise)));
  }
};

// One moment in 8 bits. A level is an f32's exponent and the top 3 bits of its mantissa. A code counts levels up from
// its block's lowest exponent, and code 0 is zero. The levels are the same under every exponent, so a value that does
// not change is not rounded again.
template <int octaves> struct MomentCodes {
  static constexpr bool is_signed = octaves * 8 < 256;
  u8 *codes, *exponents;

  DEVICE MomentCodes(u8 *codes, u8 *exponents, i64 start)
      : codes(codes + start), exponents(exponents + u64(start) / STATE_BLOCK) {}

  DEVICE Floats read(int at) const {
    Vec<u32, 2> bytes = load_words<2>(codes + at);
    u32 lowest = exponents[u32(at) / STATE_BLOCK] * 8;
    Words bits;
    UNROLL
    for (int i = 0; i < run_length; i++) {
      u32 byte = bytes[i / 4] >> i % 4 * 8, code = byte % (octaves * 8);
      bits[i] = (code ? (lowest + code) << 20 : 0) | (is_signed ? byte >> 7 << 31 : 0);
    }
    return bits_as<Floats>(bits);
  }

  // Every lane of the wave must call this. No code falls below its `least`.
  DEVICE void write(int at, bool present, Floats values, Words noise, Words least) const {
    constexpr u32 magnitude = 0x7fffffff, nan = 0x7fc00000;
    Words bits = bits_as<Words>(values), levels;
    u32 highest = 0;
    UNROLL
    for (int i = 0; i < run_length; i++) {
      levels[i] = (min(bits[i] & magnitude, nan) + (noise[i] << 4)) >> 20;
      highest = max(highest, levels[i]);
    }
    highest = reduce_lanes<1, STATE_BLOCK / run_length>(highest, Max{});
    int exponent = max(int(highest / 8) - (octaves - 1), 0);
    Vec<u32, 2> bytes = 0;
    UNROLL
    for (int i = 0; i < run_length; i++) {
      u32 code = max<int>(levels[i] - exponent * 8, least[i]);
      bytes[i / 4] |= (code | (is_signed ? bits[i] >> 31 << 7 : 0)) << i % 4 * 8;
    }
    if (!present) return;
    store_words<2>(codes + at, bytes);
    if (at % STATE_BLOCK == 0) exponents[u32(at) / STATE_BLOCK] = exponent;
  }
};

template <class> struct EightBitState {
  MomentCodes<FIRST_MOMENT_OCTAVES> first;
  MomentCodes<SECOND_MOMENT_OCTAVES> second;

  DEVICE EightBitState(const Schedule &schedule, const ParameterEntry &entry, i64 start)
      : first(state_of<u8>(schedule, entry, FIRST_CODES), state_of<u8>(schedule, entry, FIRST_EXPONENTS), start),
        second(state_of<u8>(schedule, entry, SECOND_CODES), state_of<u8>(schedule, entry, SECOND_EXPONENTS), start) {}

  DEVICE Moments read(int at) const { return {first.read(at), second.read(at)}; }

  DEVICE void write(int at, bool present, Moments moments, Words noise) const {
    // The update divides by the second moment. So one that is tiny compared with an outlier in its block is rounded up
    // to the lowest code, and not down to zero.
    Words least;
    UNROLL
    for (int i = 0; i < run_length; i++) least[i] = moments.second[i] != 0 || moments.first[i] != 0;
    first.write(at, present, moments.first, first_noise(noise), Words(0));
    second.write(at, present, moments.second, second_noise(noise), least);
  }
};

template <template <class> class State> struct AdamW : Kernel {
  using Params = AdamWParams;
  static constexpr int threads = 256;
  static constexpr int tile[2] = {chunk_length, 1};
  static constexpr int resident_blocks = 4;

  static DEVICE void run(const Params &p, Shared &) {
    float clip = clip_factor(p.step);
    if (is_nan(clip)) return;
    Task task = find_task(p.schedule);
    Chunk chunk(task);
    const AdamWRates &rates = p.rates;
    float kept = 1 - p.step.learning_rate * task.entry.weight_decay;
    float step_size = p.step.learning_rate * rates.first_correction;

    with_view(p.schedule, task.entry, chunk.first, chunk.count, [&](auto view) INLINE {
      State<typename decltype(view)::Element> state(p.schedule, task.entry, chunk.first);
      ROLLED
      for (int start = 0; start < chunk.count; start += threads * run_length) {
        int at = start + thread_index() * run_length, present = chunk.count - at;
        Moments moments;
        Words noise = 0;
        if (present > 0) {
          Floats gradient = view.read(view.gradient + at, present), weight = view.read(view.weight + at, present);
          moments = state.read(at);
          noise = draw_noise(p.step.seed, task.entry.first_counter + chunk.first + at);
          // Element by element: arithmetic on whole vectors would hold 8 copies of each rate in scalar registers.
          UNROLL
          for (int i = 0; i < run_length; i++) {
            float g = clip * gradient[i];
            float m = moments.first[i] = rates.beta1 * moments.first[i] + (1 - rates.beta1) * g;
            float v = moments.second[i] = rates.beta2 * moments.second[i] + (1 - rates.beta2) * g * g;
            float size = fast_sqrt(v) * rates.second_correction + rates.epsilon;
            weight[i] = kept * weight[i] - step_size * m * fast_rcp(size);
          }
          view.write(view.weight + at, present, weight, weight_noise(noise));
        }
        state.write(at, present > 0, moments, noise);
      }
    });
  }
};

KERNEL(adamw, AdamW<PlainState>)
KERNEL(adamw_8bit, AdamW<EightBitState>)
