#pragma once

#include <string>

#include "common/process/subprocess.h"

namespace stoker::s3 {

/// Where a store is, and who to be there.
struct Account {
  /// Empty for Amazon's own.
  std::string endpoint;
  /// Where Amazon's own is, such as "s3.us-east-1.amazonaws.com".
  std::string amazon_host;
  std::string region;
  std::string key_id;
  std::string secret;
  std::string session_token;
  std::string ca_bundle;
  /// Empty for none.
  std::string proxy;
  /// The hosts that are reached without the proxy, as `no_proxy` lists them.
  std::string unproxied_hosts;
};

/// The part of this process's environment that `find_account` reads: the variables of the AWS tools
/// and those that name a proxy. Its paths are made absolute, so that another process can use it.
Environment account_variables();

/// From the variables, then the credentials file, then the config file, as the AWS tools have it.
/// The files are read at each call, so keys may be rotated under a running job.
Result<Account> find_account(const Environment& variables);

}  // namespace stoker::s3
