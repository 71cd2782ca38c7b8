#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "services/object_store/account.h"

namespace stoker::s3 {

/// Returns the header lines that authorise a request, by AWS Signature Version 4. `address` must be
/// escaped, with its query sorted and every "=" present. libcurl can sign too, but from 8.14 to
/// 8.18 it gets a "+" in the query wrong.
///
/// The headers of a PUT include Content-MD5, so that the store checks the body. That is the one
/// checksum that every store accepts, and a bucket with Object Lock refuses an upload that has
/// none. `amazon_headers` are signed, and returned with the rest.
Result<std::vector<std::string>> signed_headers(
    const Account& account, std::string_view method, std::string_view address, ByteView body,
    const std::map<std::string, std::string>& amazon_headers = {});

}  // namespace stoker::s3
