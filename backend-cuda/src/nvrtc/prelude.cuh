// The C++ that is put before the source of every kernel. It defines `ebbtide::items` for the kernel
// to use, and the templates through which signature.rs learns the kernel's parameters.

struct __half;
struct __nv_bfloat16;

namespace ebbtide {

// The number of items of a launch. `for (size_t i : items)` visits this thread's share of them: it
// starts at the thread's index in the grid, and advances by the number of threads in the grid.
struct items {
    size_t size;

    struct cursor {
        size_t at;
        __device__ size_t operator*() const { return at; }
        __device__ void operator++() { at += size_t(gridDim.x) * blockDim.x; }
        __device__ bool operator!=(cursor end) const { return at < end.at; }
    };
    __device__ cursor begin() const { return {size_t(blockIdx.x) * blockDim.x + threadIdx.x}; }
    __device__ cursor end() const { return {size}; }
};

// The compiler describes a kernel's parameters in the mangled name of a `probe`, which has one code
// for each parameter:
// - Bits 0-1 are its role: 0 for a value, 1 for a pointer, 2 for a pointer to const, 3 for `items`.
// - Bits 2-7 are the number of its element type. signature.rs adds an `element` for each dtype.
// - The bits from 8 on are its size in bytes.
namespace detail {

template <int number> struct constant { static const int value = number; };

template <class T> struct element : constant<0> {};
template <class T> struct element<volatile T> : element<T> {};

template <class T> struct code : constant<0 + 4 * element<T>::value> {};
template <class T> struct code<T *> : constant<1 + 4 * element<T>::value> {};
template <class T> struct code<const T *> : constant<2 + 4 * element<T>::value> {};
template <class T> struct code<T &>;  // A kernel cannot take a reference.
template <> struct code<items> : constant<3> {};

template <int...> struct codes {};
template <class... T> __device__ codes<code<T>::value + 256 * sizeof(T)...> describe(void (*)(T...));
template <class Codes> __device__ char probe;

}  // namespace detail
}  // namespace ebbtide
