#pragma once

#include <string>

#include "engine/rewriter.h"
#include "match/search/matcher.h"
#include "rewrite/file_editor.h"

namespace epweave {

enum class Direction : std::uint8_t { kRewrite, kRevert };

// Takes one file that passed the prefilter from bytes to checked edits. Throws SourceError.
class FilePass {
 public:
  FilePass(std::string_view source, const RuleSet& rules, const RewriteOptions& options,
           Direction direction, const Requests& requests);

  SourceOutcome run() &&;

 private:
  [[nodiscard]] const Request* request_for(const Definition& definition) const;
  [[nodiscard]] bool is_wanted(const Definition& definition) const;
  void report_missing_definitions();
  void process(const Definition& definition);
  Change change_for(const Definition& definition, const Request* request, BlockSummary& summary);
  BlockContract contract_for(const Definition& definition, const Request* request);
  void report(Severity severity, const Code& code, std::size_t offset, std::string class_name,
              std::string cause);
  void check_result();
  [[nodiscard]] bool undoes_alike_where_touched() const;

  SourceIndex index_;
  LineTable lines_;
  const RewriteOptions& options_;
  Direction direction_;
  const Requests& requests_;
  FileEditor editors_;
  Matcher matcher_;
  SourceOutcome outcome_;
};

}  // namespace epweave
