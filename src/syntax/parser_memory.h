#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>

namespace epweave {

// While one lives, all that tree-sitter allocates on this thread comes from it, and ends with it.
// A parse makes several small allocations for each token, and this way none is freed one by one.
// What was allocated outside may be read meanwhile, but not grown or freed.
class ParserMemory {
 public:
  ParserMemory();
  ParserMemory(const ParserMemory&) = delete;
  ParserMemory& operator=(const ParserMemory&) = delete;
  ~ParserMemory();

  // To be called before any other use of tree-sitter.
  static void install();

 private:
  // Stands before each block, whose size with this is a power of two.
  union Header {
    std::size_t size_class;
    Header* next_free;
  };

  void* allocate(std::size_t size) noexcept;
  void* reallocate(void* block, std::size_t size) noexcept;
  void release(void* block) noexcept;

  std::pmr::monotonic_buffer_resource arena_;
  std::array<Header*, 64> free_{};
};

}  // namespace epweave
