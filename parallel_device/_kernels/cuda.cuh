// NumPy's arithmetic on one element, for rendered kernels. A host's compiler takes it too.
#ifndef PARALLEL_DEVICE_ARITHMETIC
#define PARALLEL_DEVICE_ARITHMETIC
#define PD __device__ inline

namespace pd {

template <class T> struct Complex { T re, im; };

template <class A, class B> constexpr bool is = false;
template <class A> constexpr bool is<A, A> = true;
template <class T> constexpr bool is_real = is<T, float> || is<T, double>;
template <class T> constexpr bool is_complex = is<T, Complex<float>> || is<T, Complex<double>>;

// Integers are computed without a sign, so that overflow wraps and is not undefined.
template <bool is_long> struct Word { typedef unsigned int type; };
template <> struct Word<true> { typedef unsigned long long type; };
template <class T> using Bits = typename Word<sizeof(T) == 8>::type;

constexpr double pi = 3.141592653589793;
PD double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

// CuPy compiles with -ftz=true, and no option undoes that, so C's operators on a float would take
// its smallest values for zero. These are therefore the only operations on one.
#ifdef __CUDACC__
#define PD_UNARY(Out, name, In, ptx, out, in, c) \
  PD Out name(In a) { Out r; asm(ptx " %0, %1;" : "=" out(r) : in(a)); return r; }
#define PD_BINARY(name, ptx, op) \
  PD float name(float a, float b) { \
    float r; asm(ptx " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; \
  }
#define PD_COMPARISON(name, ptx, op) \
  PD bool name(float a, float b) { \
    unsigned int r; asm(ptx " %0, %1, %2;" : "=r"(r) : "f"(a), "f"(b)); return r != 0; \
  }
#else
#define PD_UNARY(Out, name, In, ptx, out, in, c) PD Out name(In a) { return c(a); }
#define PD_BINARY(name, ptx, op) PD float name(float a, float b) { return a op b; }
#define PD_COMPARISON(name, ptx, op) PD bool name(float a, float b) { return a op b; }
#endif
PD_UNARY(double, widen, float, "cvt.f64.f32", "d", "f", double)
PD_UNARY(float, narrow, double, "cvt.rn.f32.f64", "f", "d", float)
PD_UNARY(float, negative, float, "neg.f32", "f", "f", -)
PD_UNARY(float, absolute, float, "abs.f32", "f", "f", ::fabs)
PD_UNARY(float, sqrt, float, "sqrt.rn.f32", "f", "f", ::sqrt)
PD_BINARY(add, "add.rn.f32", +)
PD_BINARY(subtract, "sub.rn.f32", -)
PD_BINARY(multiply, "mul.rn.f32", *)
PD_BINARY(divide, "div.rn.f32", /)
PD_COMPARISON(less, "set.lt.u32.f32", <)
PD_COMPARISON(less_equal, "set.le.u32.f32", <=)
PD_COMPARISON(equal, "set.eq.u32.f32", ==)

template <class T> PD bool less(T a, T b) { return a < b; }
template <class T> PD bool less_equal(T a, T b) { return a <= b; }
template <class T> PD bool equal(T a, T b) {
  if constexpr (is_complex<T>) return equal(a.re, b.re) && equal(a.im, b.im);
  else return a == b;
}
template <class T> PD bool not_equal(T a, T b) { return !equal(a, b); }

// Casts. Where C leaves one undefined, NumPy gives what the processor does, and this follows x86.
PD long long truncate(double a) {
  return ::fabs(a) < 9223372036854775808.0 ? (long long)a : -9223372036854775807LL - 1;
}
template <class T> PD T to_integer(double a) {
  if constexpr (is<T, unsigned long long>) {
    const double half_way = 9223372036854775808.0;
    return a >= half_way ? T(truncate(a - half_way)) ^ (1ULL << 63) : T(truncate(a));
  } else if constexpr (is<T, long long> || is<T, unsigned int>) {
    return T(truncate(a));
  } else {
    return T(::fabs(a) < 2147483648.0 ? int(a) : -2147483647 - 1);
  }
}
template <class T, class S> PD T to(S a) {
  if constexpr (is<T, S>) return a;
  else if constexpr (is<T, bool>) return !equal(a, S{});
  else if constexpr (is_complex<T> && is_complex<S>)
    return T{to<decltype(T::re)>(a.re), to<decltype(T::re)>(a.im)};
  else if constexpr (is_complex<T>) return T{to<decltype(T::re)>(a), 0};
  else if constexpr (is_complex<S>) return to<T>(a.re);
  else if constexpr (is<S, float>) return to<T>(widen(a));
  else if constexpr (is<S, double> && is<T, float>) return narrow(a);
  else if constexpr (is<S, double>) return to_integer<T>(a);
  else return T(a);
}
template <class T> PD float round_to_half(T value) {
  const double a = to<double>(value), size = ::fabs(a);
  if (size >= 65520) return narrow(::copysign(infinity(), a));
  if (!(size > 0)) return narrow(a);
  const int exponent = size < 6.103515625e-05 ? -14 : ::ilogb(a);
  return narrow(::ldexp(::rint(::ldexp(a, 10 - exponent)), exponent - 10));
}

// Between these types and CuPy's. Its half is a class that converts to and from a float.
template <class T> PD auto load(const T& a) {
  if constexpr (is<T, float16>) return float(a);
  else return a;
}
template <class T> PD Complex<T> load(const thrust::complex<T>& a) { return {a.real(), a.imag()}; }
template <class T, class S> PD void store(T& out, S a) {
  if constexpr (is_complex<S>) out = T(a.re, a.im);
  else out = T(a);
}

template <class T> PD bool isnan(T a) { return !equal(a, a); }
template <class T> PD bool isinf(T a) {
  if constexpr (is_complex<T>) return isinf(a.re) || isinf(a.im);
  else return ::fabs(to<double>(a)) == infinity();
}
template <class T> PD bool isfinite(T a) { return !isnan(a) && !isinf(a); }

template <class T> PD T add(T a, T b) {
  if constexpr (is_complex<T>) return {add(a.re, b.re), add(a.im, b.im)};
  else if constexpr (is_real<T>) return a + b;
  else return T(Bits<T>(a) + Bits<T>(b));
}
template <class T> PD T subtract(T a, T b) {
  if constexpr (is_complex<T>) return {subtract(a.re, b.re), subtract(a.im, b.im)};
  else if constexpr (is_real<T>) return a - b;
  else return T(Bits<T>(a) - Bits<T>(b));
}
template <class T> PD T multiply(T a, T b) {
  if constexpr (is_complex<T>)
    return {subtract(multiply(a.re, b.re), multiply(a.im, b.im)),
            add(multiply(a.re, b.im), multiply(a.im, b.re))};
  else if constexpr (is_real<T>) return a * b;
  else return T(Bits<T>(a) * Bits<T>(b));
}
template <class T> PD T negative(T a) {
  if constexpr (is_complex<T>) return {negative(a.re), negative(a.im)};
  else if constexpr (is_real<T>) return -a;
  else return T(0 - Bits<T>(a));
}
template <class T> PD auto absolute(T a) {
  if constexpr (is_complex<T>)
    return to<decltype(T::re)>(::hypot(to<double>(a.re), to<double>(a.im)));
  else if constexpr (is_real<T>) return ::fabs(a);
  else return less(a, T(0)) ? negative(a) : a;
}
template <class T> PD T sign(T a) {
  return less(T(0), a) ? T(1) : less(a, T(0)) ? T(-1) : isnan(a) ? a : T(0);
}
template <class T> PD T heaviside(T a, T at_zero) {
  return isnan(a) ? a : equal(a, T(0)) ? at_zero : less(a, T(0)) ? T(0) : T(1);
}
template <class T> PD T maximum(T a, T b) { return less(b, a) || isnan(a) ? a : b; }
template <class T> PD T minimum(T a, T b) { return less(a, b) || isnan(a) ? a : b; }
template <class T> PD T fmax(T a, T b) { return less(b, a) || isnan(b) ? a : b; }
template <class T> PD T fmin(T a, T b) { return less(a, b) || isnan(b) ? a : b; }

PD double sqrt(double a) { return ::sqrt(a); }
PD double divide(double a, double b) { return a / b; }
// Smith's method, which scales by the larger part so that nothing overflows on the way.
template <class T> PD Complex<T> divide(Complex<T> a, Complex<T> b) {
  if (equal(b, Complex<T>{})) return {divide(a.re, T(0)), divide(a.im, T(0))};
  if (less_equal(absolute(b.im), absolute(b.re))) {
    const T ratio = divide(b.im, b.re), scale = divide(T(1), add(b.re, multiply(b.im, ratio)));
    return {multiply(add(a.re, multiply(a.im, ratio)), scale),
            multiply(subtract(a.im, multiply(a.re, ratio)), scale)};
  }
  const T ratio = divide(b.re, b.im), scale = divide(T(1), add(b.im, multiply(b.re, ratio)));
  return {multiply(add(multiply(a.re, ratio), a.im), scale),
          multiply(subtract(multiply(a.im, ratio), a.re), scale)};
}

template <class T> PD T with_sign_of(T model, double size) {
  return to<T>(::copysign(size, to<double>(model)));
}
template <class T> PD bool is_minus_one(T a) { return less(a, T(0)) && a == T(-1); }
template <class T> PD T fmod(T a, T b) {
  if constexpr (is_real<T>) return to<T>(::fmod(to<double>(a), to<double>(b)));
  else return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
}
// Whether a quotient that was cut towards zero, and left `rest`, lies above its floor.
template <class T> PD bool is_above_floor(T rest, T b) {
  return !equal(rest, T(0)) && less(rest, T(0)) != less(b, T(0));
}
template <class T> PD T remainder(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_real<T>) {
    if (equal(rest, T(0))) return with_sign_of(b, 0);
  }
  return is_above_floor(rest, b) ? add(rest, b) : rest;
}
template <class T> PD T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_real<T>) {
    if (equal(b, T(0))) return divide(a, b);
    T whole = divide(subtract(a, rest), b);
    if (is_above_floor(rest, b)) whole = subtract(whole, T(1));
    if (equal(whole, T(0))) return with_sign_of(divide(a, b), 0);
    const T below = to<T>(::floor(to<double>(whole)));
    return less(T(0.5), subtract(whole, below)) ? add(below, T(1)) : below;
  } else {
    if (b == 0) return 0;
    return is_minus_one(b) ? negative(a) : T(a / b - is_above_floor(rest, b));
  }
}

template <class T> PD T left_shift(T a, T b) {
  return Bits<T>(b) < 8 * sizeof(T) ? T(Bits<T>(a) << b) : T(0);
}
template <class T> PD T right_shift(T a, T b) {
  return Bits<T>(b) < 8 * sizeof(T) ? T(a >> b) : less(a, T(0)) ? T(-1) : T(0);
}

// Whoever launches the kernel has refused a negative power of an integer.
template <class T> PD T power(T a, T b) {
  if constexpr (is_real<T>) {
    const double base = to<double>(a), exponent = to<double>(b);
    if (exponent == 2) return multiply(a, a);
    // CUDA's may be two bits off even where the answer is a small whole number.
    const double r = ::pow(base, exponent);
    const bool is_whole = base == ::rint(base) && exponent == ::rint(exponent) && exponent >= 0;
    return to<T>(is_whole && ::fabs(r) < 1e15 ? ::rint(r) : r);
  } else {
    T r = 1;
    for (Bits<T> left = b; left; left >>= 1, a = multiply(a, a)) {
      if (left & 1) r = multiply(r, a);
    }
    return r;
  }
}
template <class T> PD T exp(T a) {
  if constexpr (is_complex<T>) {
    const double re = to<double>(a.re), im = to<double>(a.im);
    if (im == 0) return to<T>(Complex<double>{::exp(re), im});
    if (isinf(re) && !isfinite(im))
      return to<T>(re < 0 ? Complex<double>{0, ::copysign(0.0, im)} : Complex<double>{re, im - im});
    // The modulus alone may overflow where its product with a sine does not.
    const double first = ::exp(re > 700 ? re / 2 : re), second = re > 700 ? first : 1;
    return to<T>(Complex<double>{first * ::cos(im) * second, first * ::sin(im) * second});
  } else {
    return to<T>(::exp(to<double>(a)));
  }
}
PD double logaddexp(double a, double b) {
  return a == b ? a + 0.6931471805599453 : maximum(a, b) + ::log1p(::exp(-::fabs(a - b)));
}

}  // namespace pd
#endif
