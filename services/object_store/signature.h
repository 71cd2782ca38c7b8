#pragma once

#include <string>
#include <vector>

#include "common/bytes.h"
#include "services/object_store/account.h"

namespace stoker::s3 {

/// The header lines that authorise a request, by AWS Signature Version 4. `address` must be
/// escaped, with its query sorted and every "=" present. libcurl's own signing is wrong for a "+"
/// in the query from 8.14 to 8.18.
///
/// Those of a PUT also have the store check the body, by Content-MD5. That is the one checksum
/// which every store takes, and a bucket with Object Lock refuses an upload with none.
Result<std::vector<std::string>> signed_headers(const Account& account, std::string_view method,
                                                std::string_view address, ByteView body);

}  // namespace stoker::s3
