package traefik

import (
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/api"
)

// CheckHosts refuses a claim whose routers could get traffic, or ask for a
// certificate, for a host name beyond the token's.
func CheckHosts(caller api.Token, c api.Claim) error {
	if len(caller.Hosts) == 0 {
		return nil
	}
	for key, router := range parse(c.Service, c.Labels).routers {
		// A broken router is never served.
		if !router.broken && !router.staysWithin(caller) {
			return api.Errorf(api.CodeForbidden, "token %q is limited to the host names %v, and %s router %q is not; every branch of its rule must have Host or HostSNI with those names, and tls.domains no others. Without a rule of your own, set the label berth.host",
				caller.Name, caller.Hosts, key.kind, key.name).At("labels")
		}
	}
	return nil
}

func (r *routerSpec) staysWithin(caller api.Token) bool {
	foreign := func(host string) bool { return host != "" && !caller.AllowsHost(host) }
	if r.TLS != nil && slices.ContainsFunc(r.TLS.Domains, func(d Domain) bool { return foreign(d.Main) || slices.ContainsFunc(d.SANs, foreign) }) {
		return false
	}
	expr, err := parser.ParseExpr(r.Rule) // a UDP router has no rule, and takes a whole entry point
	return err == nil && needsHost(expr) && !namesOtherHost(expr, caller)
}

// needsHost reports whether a rule can match only if one of its host matchers does.
func needsHost(expr ast.Expr) bool {
	switch e := expr.(type) {
	case *ast.ParenExpr:
		return needsHost(e.X)
	case *ast.BinaryExpr:
		left, right := needsHost(e.X), needsHost(e.Y)
		return left && right || e.Op == token.LAND && (left || right)
	}
	return len(hostsOf(expr)) > 0
}

// namesOtherHost looks at all of a rule, since Traefik asks for a certificate
// for every host in it, and gives that host the router's TLS options.
func namesOtherHost(expr ast.Expr, caller api.Token) bool {
	for node := range ast.Preorder(expr) {
		if slices.ContainsFunc(hostsOf(node), func(host string) bool { return !caller.AllowsHost(host) }) {
			return true
		}
	}
	return false
}

// matchesEveryHost reports whether a rule, which may be empty, is not tied to host names.
func matchesEveryHost(rule string) bool {
	expr, err := parser.ParseExpr(rule)
	if err != nil || !needsHost(expr) {
		return true
	}
	for node := range ast.Preorder(expr) {
		if slices.Contains(hostsOf(node), "*") {
			return true
		}
	}
	return false
}

// hostsOf returns the values of a matcher of host names, and nothing for any other node.
func hostsOf(node ast.Node) (hosts []string) {
	call, ok := node.(*ast.CallExpr)
	if !ok {
		return nil
	}
	if name, ok := call.Fun.(*ast.Ident); ok && slices.Contains([]string{"host", "hostheader", "hostsni"}, strings.ToLower(name.Name)) {
		for _, arg := range call.Args {
			if text, ok := arg.(*ast.BasicLit); ok {
				host, _ := strconv.Unquote(text.Value) // the parser has checked it
				hosts = append(hosts, host)
			}
		}
	}
	return hosts
}
