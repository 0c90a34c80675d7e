#pragma once

#include <gmock/gmock.h>

// The statement throws an `Error` whose message holds `text`.
#define EXPECT_ERROR(Error, statement, text) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr(text)))
