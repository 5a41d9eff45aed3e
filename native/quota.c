// The CPU quota of this process's cgroups, which ONNX Runtime's default pool ignores.

#include <stdio.h>
#include <string.h>

#include "common.h"
#include "system.h"

// Returns how many it has read: none if the group is not visible here, or its quota is "max".
static int read_numbers(const char* root, const char* controller, const char* group, const char* name,
                        long long* numbers) {
  char path[3 * KILN_PATH_SIZE];
  snprintf(path, sizeof path, "%s%s%s/%s", root, controller, group, name);
  FILE* file = fopen(path, "r");
  if (!file) return 0;
  int count = fscanf(file, "%18lld %18lld", numbers, numbers + 1);
  fclose(file);
  return count;
}

static size_t quota_of(const char* root, const char* group, bool is_v2) {
  long long numbers[3] = {0};  // the quota and the period
  bool is_read = is_v2 ? read_numbers(root, "", group, "cpu.max", numbers) == 2
                       : read_numbers(root, "/cpu", group, "cpu.cfs_quota_us", numbers) == 1 &&
                             read_numbers(root, "/cpu", group, "cpu.cfs_period_us", numbers + 1) == 1;
  return is_read && numbers[0] > 0 && numbers[1] > 0 ? (size_t)((numbers[0] - 1) / numbers[1] + 1) : 0;
}

size_t kiln_cpu_quota(const char* membership, const char* root) {
  FILE* file = fopen(membership, "r");
  size_t least = 0;
  // Each line is NUMBER:CONTROLLERS:GROUP.
  for (char line[KILN_PATH_SIZE]; file && fgets(line, sizeof line, file);) {
    line[strcspn(line, "\n")] = '\0';
    char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    if (!group) continue;
    bool is_v2 = group == controllers + 1;
    *controllers = *group++ = ',';
    const char* cpu = strstr(controllers, ",cpu,");
    if (!is_v2 && !(cpu && cpu < group)) continue;
    // Up to the root, which is where a container sees its own group.
    for (char* end = group + strlen(group); end; end = strrchr(group, '/')) {
      *end = '\0';
      size_t quota = quota_of(root, group, is_v2);
      if (quota && (!least || quota < least)) least = quota;
    }
  }
  if (file) fclose(file);
  return least;
}
