// A step list as the executor reads it. cffi reads this file too, so the encoder takes its numbers from here.
//
// A program is little-endian int64 words, followed by the bytes of its ELF libraries:
//
//   the header, the length of each library, the first value of each register, the instructions
//
// Buffers are numbered in the order: the status, the weights, the inputs, the outputs, the slots.

#define KILN_THREADS_REGISTER 0  // holds the number of threads for which the work is divided
#define KILN_MOST_AXES 64

enum {
  KILN_HEADER_WEIGHTS,
  KILN_HEADER_INPUTS,
  KILN_HEADER_OUTPUTS,
  KILN_HEADER_SLOTS,
  KILN_HEADER_KERNELS,  // numbered through the libraries' exports, in order
  KILN_HEADER_SCRATCH,  // the most bytes that a workgroup needs
  KILN_HEADER_LIBRARIES,
  KILN_HEADER_REGISTERS,
  KILN_HEADER_INSTRUCTIONS,  // in words
  KILN_HEADER_WORDS
};

// An instruction is one of these and its operands. A list, in brackets, starts with its length. Sizes and conditions
// are registers. Arithmetic wraps, and has its result first.
enum {
  KILN_ADD,
  KILN_MUL,
  KILN_DIV,  // rounds down; a divisor of 0 counts as 1
  KILN_MIN,
  KILN_MAX,
  KILN_LESS,
  KILN_EQUAL,
  KILN_WRAP,         // result, value, 32 or 64 bits; it forgives all overflow so far
  KILN_SELECT,       // result, condition, then, else
  KILN_MOVE,         // result, value
  KILN_JUMP,         // a word's position among the instructions
  KILN_JUMP_UNLESS,  // condition, position
  KILN_SHAPE,        // input, [sizes]: the run does not fit unless the input has this rank
  KILN_ASSUME,       // condition, failure or -1: the run does not fit unless it holds
  KILN_ACCEPT,       // in the guard: the run does not fit if any arithmetic has overflowed
  KILN_ALLOCATE,     // output, length, [sizes]
  KILN_UPDATE,       // input, output, result: whether they are the same memory, which then needs no copy
  KILN_BIND,         // copies the inputs that are misaligned, or whose memory an output has
  KILN_RESERVE,      // slot, length, kept length
  KILN_DISPATCH,     // kernel, node, workgroups, grains, [sizes], [buffers], [notes for a profile]
  KILN_COPY,         // source, target, length, offset
  KILN_FILL,         // target, [sizes]
  KILN_READ,         // source, [results]
  KILN_CHECK,        // condition, failure
  KILN_SWAP,         // slot, slot
  KILN_BARRIER,
  KILN_WAIT,  // until all earlier instructions have had their effect
  KILN_END,
  KILN_OPCODES
};

// How a run ends.
enum {
  KILN_DONE,
  KILN_MISFIT,  // The program assumes something that does not hold. It has made no output.
  KILN_FAILED,  // a check, or a kernel that verifies data
  KILN_STOPPED,  // by the host
  KILN_NO_MEMORY,
  KILN_MALFORMED  // The program would have left its buffers.
};
