#include "symbols.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <system_error>

namespace {

struct Library {
  const dl_phdr_info& image;

  const ElfW(Phdr) & segment(auto matches) const {
    return *std::ranges::find_if(std::span(image.dlpi_phdr, image.dlpi_phnum), matches);
  }

  template <class T>
  T* table(ElfW(Sxword) tag) const {
    const auto& dynamic = segment([](const auto& each) { return each.p_type == PT_DYNAMIC; });
    auto* entry = reinterpret_cast<const ElfW(Dyn)*>(image.dlpi_addr + dynamic.p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? reinterpret_cast<T*>(entry->d_un.d_ptr) : nullptr;
  }

  // The symbols that a lookup can find. The last chain of the hash table ends with the last one.
  std::span<ElfW(Sym)> exported() const {
    const auto* header = table<const uint32_t>(DT_GNU_HASH);
    if (!header) return {};
    const uint32_t bucket_count = header[0], first = header[1], filter_words = header[2];
    const uint32_t* buckets = header + 4 + filter_words * sizeof(ElfW(Addr)) / 4;
    uint32_t last = *std::max_element(buckets, buckets + bucket_count);
    if (last < first) return {};
    while (!(buckets[bucket_count + last - first] & 1)) ++last;
    return {table<ElfW(Sym)>(DT_SYMTAB) + first, last + 1 - first};
  }

  // Gives the pages of these symbols their segment's rights, and `more`.
  bool protect(std::span<ElfW(Sym)> symbols, int more) const {
    const auto start = reinterpret_cast<uintptr_t>(symbols.data());
    const auto& loaded = segment([&](const auto& each) {
      return each.p_type == PT_LOAD && start - image.dlpi_addr - each.p_vaddr < each.p_memsz;
    });
    const int rights = PROT_READ | (loaded.p_flags & PF_W ? PROT_WRITE : 0) |
                       (loaded.p_flags & PF_X ? PROT_EXEC : 0);
    const uintptr_t page = start - start % sysconf(_SC_PAGESIZE);
    const size_t bytes = start + symbols.size_bytes() - page;
    return mprotect(reinterpret_cast<void*>(page), bytes, rights | more) == 0;
  }
};

bool is_standard_template(const ElfW(Sym) & symbol, std::string_view name) {
  return symbol.st_info == ELF64_ST_INFO(STB_WEAK, STT_FUNC) &&
         (name.starts_with("_ZNSt") || name.starts_with("_ZNKSt") || name.starts_with("_ZSt"));
}

// Returns an error number. The loader passes over a symbol whose value is zero.
int hide_in(dl_phdr_info* image, size_t, void* name_part) {
  if (!std::strstr(image->dlpi_name, static_cast<const char*>(name_part))) return 0;
  const Library library{*image};
  const auto symbols = library.exported();
  if (symbols.empty()) return 0;
  if (!library.protect(symbols, PROT_WRITE)) return errno;
  const char* names = library.table<const char>(DT_STRTAB);
  for (auto& symbol : symbols) {
    if (is_standard_template(symbol, names + symbol.st_name)) symbol.st_value = 0;
  }
  return library.protect(symbols, 0) ? 0 : errno;
}

}  // namespace

void hide_standard_templates(std::string name_part) {
  if (const int error = dl_iterate_phdr(hide_in, name_part.data())) {
    throw std::system_error(error, std::generic_category(), "cannot change a symbol table");
  }
}
