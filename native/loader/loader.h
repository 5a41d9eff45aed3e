// Reads compiled models' archives and loads their code, for Python and for hosts without it. It knows nothing of ONNX
// Runtime. cffi reads this file too, so it has no includes or guards. docs/reference/format.md has the layout.

#define KILN_FORMAT_VERSION 1
// Raise this when code that a release has stored would be misread, or is found to be wrong. Its meaning rests on the
// records of store/, on a back end's calling convention, layout and targets, and on the evaluation of sizes and
// of constants.
#define KILN_CODE_VERSION 2
#define KILN_LEAST_ARCHIVE_BYTES 320  // XXH3 has other methods for short inputs.
#define KILN_KEY_BYTES 32
#define KILN_DIGEST_BYTES 32

typedef struct {
  const char* data;
  size_t size;
} KilnBytes;

typedef struct {
  KilnBytes whole;
  bool is_mapped;   // from a file, so that its pages can be given back once they are read
  KilnBytes index;  // a copy
  struct JsonToken* tokens;
  KilnBytes* buffers;
  size_t buffer_count;
  uint8_t digest[KILN_DIGEST_BYTES];  // of what is signed, after kiln_copy_signed
  char problem[128];
} KilnArchive;

// One partition's programs, with their packed weights.
typedef struct {
  void** programs;
  size_t count;
  char* packed;
  size_t packed_size;
} KilnPartition;

// Checks the header, the checksum and the table of buffers. Returns what is wrong, or NULL. Close it either way.
const char* kiln_open_archive(KilnArchive* archive, const char* data, size_t size, bool is_mapped);
void kiln_close_archive(KilnArchive* archive);

// The room that kiln_copy_signed needs, or 0 if the archive has no signature.
size_t kiln_signed_size(const KilnArchive* archive);
// Moves the signed buffers there, since a mapped file can change after it is verified, and takes their digest.
void kiln_copy_signed(KilnArchive* archive, char* room);
bool kiln_is_signed_with(const KilnArchive* archive, const uint8_t* key);

// Runs stored code, so the archive must be trusted, and the target at this position must be one that runs here. The
// buffers must outlive the partition. Returns what is wrong, or NULL. Unload it either way.
const char* kiln_load_partition(const KilnArchive* archive, size_t target, const char* name, KilnPartition* partition);
void kiln_unload_partition(KilnPartition* partition);
// Where one of these programs has a weight.
KilnBytes kiln_find_weight(const void* program, size_t position);

// Whether this processor is of an architecture, as LLVM names it, or has a feature, as Linux names it.
bool kiln_processor_has(const char* name);
