#pragma once

#include <cstddef>

// docs/limits.md states these. They keep the parser, which can take 200 bytes of memory for each
// byte it reads, and the recursive passes over its trees, within bounds.
namespace epweave::limits {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kFileBytes = 64 * kKiB * kKiB;
inline constexpr std::size_t kIndentLevels = 100;   // As in CPython.
inline constexpr std::size_t kBracketLevels = 200;  // As in CPython.
// Statements, comments, strings of several lines and unpacking stars: of each, in one file.
inline constexpr std::size_t kListedParts = 1'000'000;

// The rest apply only to definitions that are parsed.
inline constexpr std::size_t kParsedBytes = 4 * kKiB * kKiB;
inline constexpr std::size_t kDefinitionBytes = 512 * kKiB;
inline constexpr std::size_t kStatementBytes = 64 * kKiB;
inline constexpr std::size_t kTreeDepth = 400;
// Dataflow is quadratic in the worst case, so a method that touches the experts is bounded too.
inline constexpr std::size_t kAnalysedBindings = 1000;
inline constexpr std::size_t kAnalysedMethods = 1000;  // So is following calls between them.

}  // namespace epweave::limits
