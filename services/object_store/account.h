#pragma once

#include <string>

#include "common/process/subprocess.h"

namespace stoker::s3 {

/// Where an S3 store is, how to reach it, and the credentials to use there.
struct Account {
  /// The store's URL. It is empty for Amazon's own S3.
  std::string endpoint;
  /// The host to use if `endpoint` is empty, such as "s3.us-east-1.amazonaws.com".
  std::string amazon_host;
  std::string region;
  /// It is empty if the keys have to be fetched, which `AccountSource` does.
  std::string key_id;
  std::string secret;
  std::string session_token;
  std::string ca_bundle;
  /// The proxy's URL, or empty for a direct connection.
  std::string proxy;
  /// The hosts that are reached without the proxy, as `no_proxy` lists them.
  std::string unproxied_hosts;
};

/// The part of this process's environment that `find_account` reads: the variables of the AWS tools
/// and those that name a proxy. Its paths are made absolute, so that another process can use it.
Environment account_variables();

/// Works out the account as the AWS tools do: from the variables, then the credentials file, then
/// the config file. The files are read at each call, so keys may be rotated under a running job.
/// It starts no program and asks no service.
Result<Account> find_account(const Environment& variables);

}  // namespace stoker::s3
