#include "services/object_store/account.h"

#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

constexpr const char* kServices =
    "[default]\nendpoint_url = http://profile\nservices = lab\n"
    "[services lab]\nsqs =\n  endpoint_url = http://queue\ns3 =\n  endpoint_url = "
    "http://service/\n";

class AccountTest : public ::testing::Test {
 protected:
  Result<s3::Account> find(const std::string& config, Environment variables = {}) const {
    variables.insert({{"AWS_CONFIG_FILE", folder.write("config", config)},
                      {"AWS_ACCESS_KEY_ID", "ID"},
                      {"AWS_SECRET_ACCESS_KEY", "secret"}});
    return s3::find_account(variables);
  }
  std::string endpoint(const std::string& config, Environment variables = {}) const {
    return must(find(config, std::move(variables))).endpoint;
  }

  TempDir folder;
};

TEST_F(AccountTest, AVariableBeatsTheServicesSectionWhichBeatsTheProfile) {
  EXPECT_EQ(endpoint(kServices, {{"AWS_ENDPOINT_URL", "http://variable"}}), "http://variable");
  EXPECT_EQ(endpoint(kServices), "http://service");
  EXPECT_EQ(endpoint("[default]\nendpoint_url = http://profile\nservices = lab\n[services lab]\n"
                     "sqs =\n  endpoint_url = http://queue\n"),
            "http://profile");
}

TEST_F(AccountTest, AnEndpointIsFoundInEveryWayThatPeopleWriteOne) {
  EXPECT_EQ(endpoint("[default]\r\ns3 =\r\n\tEndpoint_URL = http://nested\r\n"), "http://nested");
  EXPECT_EQ(endpoint("[profile  \"my lab\"]\nendpoint_url = http://quoted\n",
                     {{"AWS_DEFAULT_PROFILE", "my lab"}}),
            "http://quoted");
}

TEST_F(AccountTest, ConfiguredEndpointsAreIgnoredOnRequest) {
  const std::string ignoring =
      std::string(kServices) + "[default]\nignore_configured_endpoint_urls = True\n";
  EXPECT_EQ(endpoint(ignoring, {{"AWS_ENDPOINT_URL_S3", "http://variable"}}), "");
  EXPECT_EQ(endpoint(ignoring, {{"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "false"}}),
            "http://service");
  EXPECT_EQ(endpoint(kServices, {{"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true"}}), "");
}

TEST_F(AccountTest, AMistakeThatWouldSendRequestsToAmazonIsRefused) {
  constexpr Code kRefused = Code::kInvalidArgument;
  EXPECT_TRUE(fails(find("[default]\nservices = lab\n"), kRefused, "no [services lab]"));
  EXPECT_TRUE(
      fails(find("[default]\nservices = lab\n[services lab]\ns3 =\nendpoint_url = http://a\n"),
            kRefused, "indent it under `s3 =`"));
  EXPECT_TRUE(fails(find(kServices, {{"AWS_PROFILE", "lba"}}), kRefused, "no AWS profile lba"));
  EXPECT_TRUE(fails(find(kServices, {{"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "1"}}), kRefused,
                    "give true or false"));
}

TEST_F(AccountTest, AmazonsHostFollowsTheRegionAndTheKindOfEndpoint) {
  EXPECT_EQ(must(find("")).amazon_host, "s3.us-east-1.amazonaws.com");
  EXPECT_EQ(must(find("[default]\nregion = cn-north-1\n")).amazon_host,
            "s3.cn-north-1.amazonaws.com.cn");
  EXPECT_EQ(
      must(find("[default]\nuse_fips_endpoint = true\n", {{"AWS_USE_DUALSTACK_ENDPOINT", "true"}}))
          .amazon_host,
      "s3-fips.dualstack.us-east-1.amazonaws.com");
}

TEST_F(AccountTest, TheProxyIsThatOfTheEndpointsScheme) {
  Environment variables{{"HTTP_PROXY", "header"}, {"HTTPS_PROXY", "tls"}, {"all_proxy", "any"}};
  EXPECT_EQ(must(find("", variables)).proxy, "tls");
  EXPECT_EQ(must(find(kServices, variables)).proxy, "any");
  variables.insert({{"http_proxy", "plain"}, {"https_proxy", "lower"}});
  EXPECT_EQ(must(find("", variables)).proxy, "lower");
  EXPECT_EQ(must(find(kServices, variables)).proxy, "plain");
}

}  // namespace
}  // namespace stoker::testing
