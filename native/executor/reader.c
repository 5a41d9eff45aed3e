// Reads a program's words, and checks them once so that the interpreter need not.

#include <stdlib.h>
#include <string.h>

#include "program.h"

#define MOST_ITEMS (1 << 27)  // of anything that the header counts
#define MOST_KERNEL_ARGUMENTS 255

// A letter for each operand, in capitals for a list: a register, a buffer, one that may be written, an input, an
// output, a slot, a kernel, a position to jump to, or any number.
static const char* const OPERANDS[KILN_OPCODES] = {
    [KILN_ADD] = "rrr",    [KILN_MUL] = "rrr",          [KILN_DIV] = "rrr",    [KILN_MIN] = "rrr",
    [KILN_MAX] = "rrr",    [KILN_LESS] = "rrr",         [KILN_EQUAL] = "rrr",  [KILN_SELECT] = "rrrr",
    [KILN_MOVE] = "rr",    [KILN_JUMP] = "j",           [KILN_SHAPE] = "iR",   [KILN_JUMP_UNLESS] = "rj",
    [KILN_ASSUME] = "rn",  [KILN_ACCEPT] = "",          [KILN_UPDATE] = "ior", [KILN_ALLOCATE] = "orR",
    [KILN_BIND] = "",      [KILN_RESERVE] = "srr",      [KILN_COPY] = "bwrr",  [KILN_DISPATCH] = "knrrRBR",
    [KILN_FILL] = "sR",    [KILN_READ] = "bR",          [KILN_CHECK] = "rn",   [KILN_SWAP] = "ss",
    [KILN_BARRIER] = "",   [KILN_WAIT] = "",            [KILN_END] = "",       [KILN_WRAP] = "rrn",
};

enum { STARTS_INSTRUCTION = 1, IS_TARGET = 2 };

static bool within(int64_t number, size_t start, size_t end) { return (uint64_t)number - start < end - start; }

static bool is_valid(const Program* p, size_t length, char kind, int64_t operand) {
  switch (kind) {
    case 'r':
    case 'R': return within(operand, 0, p->register_count);
    case 'b':
    case 'B': return within(operand, 0, p->buffer_count);
    case 'w': return within(operand, p->first_output, p->buffer_count);
    case 'i': return within(operand, p->first_input, p->first_output);
    case 'o': return within(operand, p->first_output, p->first_slot);
    case 's': return within(operand, p->first_slot, p->buffer_count);
    case 'k': return within(operand, 0, p->kernel_count);
    case 'j': return within(operand, 0, length);
    default: return true;
  }
}

static int64_t longest_list(int64_t opcode) {
  return opcode == KILN_DISPATCH ? MOST_KERNEL_ARGUMENTS : opcode == KILN_ALLOCATE ? KILN_MOST_AXES : MOST_ITEMS;
}

static const char* check_instructions(const Program* p, size_t length, uint8_t* marks) {
  const int64_t* words = p->instructions;
  int64_t opcode = -1;
  for (size_t at = 0; at < length;) {
    marks[at] |= STARTS_INSTRUCTION;
    if (!within(opcode = words[at++], 0, KILN_OPCODES)) return "an instruction is unknown";
    for (const char* kind = OPERANDS[opcode]; *kind; kind++) {
      int64_t count = *kind >= 'a' ? 1 : at < length ? words[at++] : -1;
      if ((uint64_t)count > length - at) return "an instruction is cut short";
      if (count > longest_list(opcode)) return "an instruction has too many operands";
      for (; count; count--, at++) {
        if (!is_valid(p, length, *kind, words[at])) return "an operand is out of range";
        if (*kind == 'j') marks[words[at]] |= IS_TARGET;
      }
    }
  }
  for (size_t at = 0; at < length; at++) {
    if (marks[at] == IS_TARGET) return "a jump leads into an instruction";
  }
  return opcode == KILN_END ? NULL : "the instructions have no end";
}

const char* kiln_program_read(const char* code, size_t size, Program* p) {
  uint64_t header[KILN_HEADER_WORDS];
  if (size < sizeof header) return "the program is truncated";
  memcpy(header, code, sizeof header);
  for (size_t i = 0; i < KILN_HEADER_WORDS; i++) {
    if (header[i] > MOST_ITEMS) return "a count in the program's header is too large";
  }
  p->weights = header[KILN_HEADER_WEIGHTS];
  p->inputs = header[KILN_HEADER_INPUTS];
  p->outputs = header[KILN_HEADER_OUTPUTS];
  p->slots = header[KILN_HEADER_SLOTS];
  p->kernel_count = header[KILN_HEADER_KERNELS];
  p->scratch_bytes = header[KILN_HEADER_SCRATCH];
  p->library_count = header[KILN_HEADER_LIBRARIES];
  p->register_count = header[KILN_HEADER_REGISTERS];
  p->first_input = 1 + p->weights;
  p->first_output = p->first_input + p->inputs;
  p->first_slot = p->first_output + p->outputs;
  p->buffer_count = p->first_slot + p->slots;

  size_t length = header[KILN_HEADER_INSTRUCTIONS], bytes = 8 * (p->library_count + p->register_count + length);
  size_t rest = size - sizeof header;
  if (rest < bytes) return "the program is truncated";
  // Each of these takes an instruction or a symbol, so a short program cannot ask for long tables.
  if (p->inputs + p->outputs + p->slots > length || p->kernel_count > size) return "the program's header is not valid";
  if (p->register_count <= KILN_THREADS_REGISTER) return "the program has no registers";
  if (!(p->words = malloc(bytes))) return "there is no memory for the program";
  p->library_sizes = memcpy(p->words, code + sizeof header, bytes);
  p->registers = p->library_sizes + p->library_count;
  p->instructions = p->registers + p->register_count;
  p->libraries = code + sizeof header + bytes;
  rest -= bytes;
  for (size_t i = 0; i < p->library_count; i++) {
    if ((uint64_t)p->library_sizes[i] > rest) return "the program is truncated";
    rest -= (size_t)p->library_sizes[i];
  }
  if (rest) return "the program has bytes after its end";

  uint8_t* marks = calloc(length + 1, 1);
  const char* problem = marks ? check_instructions(p, length, marks) : "there is no memory for the program";
  free(marks);
  return problem;
}
