//! The GraphQL support, against the replies of a real server library.
