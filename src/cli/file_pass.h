#pragma once

#include <map>
#include <string>

#include "cli/pipeline.h"
#include "match/matcher.h"
#include "rewrite/class_editor.h"

namespace epweave {

enum class Direction : std::uint8_t { kRewrite, kRevert };

// Takes one file that passed the prefilter from bytes to checked edits. Throws SourceError.
class FilePass {
 public:
  FilePass(std::string_view source, const RuleSet& rules, const PipelineOptions& options,
           Direction direction);

  SourceOutcome run() &&;

 private:
  const ClassEditor& editor_for(const Definition& definition);
  void process(const Definition& definition);
  ClassChange change_for(const Definition& definition, BlockSummary& summary);
  [[nodiscard]] bool has_skip_comment(const Definition& definition) const;
  void report(Severity severity, const Code& code, std::size_t offset, std::string class_name,
              std::string cause);
  void check_result();

  SourceIndex index_;
  LineTable lines_;
  const PipelineOptions& options_;
  Direction direction_;
  Matcher matcher_;
  std::map<const Definition*, ClassEditor> editors_;
  SourceOutcome outcome_;
};

}  // namespace epweave
