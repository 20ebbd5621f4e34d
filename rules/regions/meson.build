rule_files += files('routed-call.toml')
