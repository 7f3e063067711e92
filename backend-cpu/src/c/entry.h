/* The macros that the generated glue uses (see glue.rs). Every library is built with them.
 *
 * They have the C compiler describe the type of each of the kernel's parameters as one number, its
 * code:
 *
 *   bits 0-7    the size of an element, in bytes
 *   bits 8-11   the element's family: 1 bool, 2 signed, 3 unsigned, 4 float, 5 complex, 0 other
 *   bits 12 on  0 for a value, 1 for a pointer, 2 for a pointer to const
 *
 * The code of a struct or a union is instead its size, negated.
 *
 * The array `ebbtide_params` holds a marker and then the codes, so that they can be found in the
 * library's bytes without loading it. */

/* An expression of type T, which is never evaluated. Type class 5 is that of pointers, and 12 and
 * 13 are those of structs and unions. */
#define EBBTIDE_VALUE(T) (*(T *)0)
#define EBBTIDE_IS_POINTER(T) (__builtin_classify_type(EBBTIDE_VALUE(T)) == 5)
#define EBBTIDE_IS_STRUCT(T)                                                                      \
    (__builtin_classify_type(EBBTIDE_VALUE(T)) == 12 ||                                           \
     __builtin_classify_type(EBBTIDE_VALUE(T)) == 13)

#define EBBTIDE_CASE(type, family)                                                                \
    type : (family << 8 | sizeof(type)), type * : (family << 8 | sizeof(type)),                   \
    const type * : (family << 8 | sizeof(type)),

#ifdef __FLT16_MAX__
#define EBBTIDE_HALF EBBTIDE_CASE(_Float16, 4)
#else
#define EBBTIDE_HALF
#endif

/* Bits 0-11 of the code of T. */
#define EBBTIDE_ELEMENT(T)                                                                        \
    _Generic(EBBTIDE_VALUE(T), EBBTIDE_CASE(_Bool, 1) EBBTIDE_CASE(signed char, 2)                \
        EBBTIDE_CASE(short, 2) EBBTIDE_CASE(int, 2) EBBTIDE_CASE(long, 2)                         \
        EBBTIDE_CASE(long long, 2) EBBTIDE_CASE(unsigned char, 3) EBBTIDE_CASE(unsigned short, 3) \
        EBBTIDE_CASE(unsigned, 3) EBBTIDE_CASE(unsigned long, 3)                                  \
        EBBTIDE_CASE(unsigned long long, 3) EBBTIDE_HALF EBBTIDE_CASE(float, 4)                   \
        EBBTIDE_CASE(double, 4) EBBTIDE_CASE(float _Complex, 5) EBBTIDE_CASE(double _Complex, 5)  \
        default : 0)

/* Bits 12 on of the code of T. A conditional between any pointer and a `void *` has the type
 * `void *` with the qualifiers of the first one's target, which shows whether that is const. */
#define EBBTIDE_ACCESS(T)                                                                         \
    _Generic(1 ? __builtin_choose_expr(EBBTIDE_IS_POINTER(T), EBBTIDE_VALUE(T), (char *)1)        \
               : (void *)1,                                                                       \
        const void * : 2, const volatile void * : 2, default : EBBTIDE_IS_POINTER(T))

#define EBBTIDE_CODE(T)                                                                           \
    (EBBTIDE_IS_STRUCT(T) ? -(int)sizeof(T) : (int)(EBBTIDE_ACCESS(T) << 12 | EBBTIDE_ELEMENT(T)))

/* Argument i, as a T. An array's address is the value itself; a scalar or a struct is read through
 * its own. The packed wrapper lets a struct ask for more alignment than that address has. */
#define EBBTIDE_ARG(T, i)                                                                         \
    (((struct __attribute__((packed, may_alias)) { T value; } *)                                  \
          (EBBTIDE_IS_POINTER(T) ? (void *)&ebbtide_args[i] : ebbtide_args[i]))->value)

/* Defines the table of codes, which the library exports so that it is not optimised away. */
#define EBBTIDE_TABLE(...) EBBTIDE_EXPORT const int ebbtide_params[] = {__VA_ARGS__};

/* The function f, called in a way that keeps the compiler from compiling a second, inlined copy. */
#define EBBTIDE_INDIRECT(f) (*(__typeof__(f) *volatile){f})

/* Defines an entry, which the library exports. */
#define EBBTIDE_ENTRY(symbol, call)                                                               \
    EBBTIDE_EXPORT void symbol(                                                                   \
        __SIZE_TYPE__ ebbtide_begin, __SIZE_TYPE__ ebbtide_end, void *const *ebbtide_args) {      \
        _Static_assert(__builtin_types_compatible_p(__typeof__ call, void),                       \
                       "a kernel must return void");                                              \
        (void)ebbtide_args;                                                                       \
        call;                                                                                     \
    }
