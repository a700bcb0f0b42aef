// Package api holds the types of Berth's HTTP API, their validation, and its
// coded errors. It imports the standard library only.
//
// A [Range] names port numbers and the sources that may reach them. A [Node]
// is a host, with its own copy of every range. A [Claim] is all the ports of
// one workload instance on one node.
package api
