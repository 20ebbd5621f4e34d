#pragma once

#include "contract/rule_file.h"
#include "match/rules/rules.h"
#include "match/rules/vocabulary.h"

// Each of these throws Error.
namespace epweave {

Rule parse_rule(const RuleFile& file);
// Compiles the rule's query and patterns. Tests do this for the built-in rules, so runs need not.
void check_rule(const Rule& rule, const std::string& path);
Vocabulary parse_vocabulary(const RuleFile& file);
Holders parse_holders(const RuleFile& file);

}  // namespace epweave
