package cloudtest

import (
	"cmp"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// GoogleRoutes are the stand-in's methods, by their ids in the API's discovery document. A test of berth-cloud compares them with it.
func GoogleRoutes() map[string]string {
	return map[string]string{
		"firewalls.list":        "GET projects/{project}/global/firewalls",
		"firewalls.insert":      "POST projects/{project}/global/firewalls",
		"firewalls.update":      "PUT projects/{project}/global/firewalls/{firewall}",
		"firewalls.delete":      "DELETE projects/{project}/global/firewalls/{firewall}",
		"globalOperations.wait": "POST projects/{project}/global/operations/{operation}/wait",
	}
}

// Google stands in for the firewall rules of one project, whatever its name. The API is below /compute/v1/.
type Google struct {
	meter
	mux   *http.ServeMux
	quota int
	rules map[string]GoogleRule
	// listing is the one whose pages are being given out.
	listing    []GoogleRule
	operations map[string]*operation
}

// operation takes effect when it is done.
type operation struct {
	waits  int
	apply  func() *failure
	failed *failure
}

type failure struct {
	status          int
	reason, message string
}

// NewGoogle returns a project with no rules, and a quota of so many.
func NewGoogle(quota int) *Google {
	g := &Google{mux: http.NewServeMux(), quota: quota, rules: map[string]GoogleRule{}, operations: map[string]*operation{}}
	g.mux.HandleFunc("POST /token", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, map[string]any{"access_token": "stand-in", "token_type": "Bearer", "expires_in": 3600})
	})
	for id, handle := range map[string]func(*http.Request) (any, *failure){
		"firewalls.list": g.list, "firewalls.insert": g.put, "firewalls.update": g.put, "firewalls.delete": g.remove, "globalOperations.wait": g.wait,
	} {
		g.mux.HandleFunc(strings.Replace(GoogleRoutes()[id], " ", " /compute/v1/", 1), func(w http.ResponseWriter, r *http.Request) { g.serve(w, r, handle) })
	}
	return g
}

func (g *Google) ServeHTTP(w http.ResponseWriter, r *http.Request) { g.mux.ServeHTTP(w, r) }

func (g *Google) serve(w http.ResponseWriter, r *http.Request, handle func(*http.Request) (any, *failure)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var body any
	var f *failure
	switch {
	case !strings.HasPrefix(r.Header.Get("Authorization"), "Bearer "):
		f = &failure{http.StatusUnauthorized, "required", "Login Required."}
	case !g.admit():
		f = &failure{http.StatusForbidden, "rateLimitExceeded", "Rate Limit Exceeded"}
	default:
		body, f = handle(r)
	}
	if f == nil {
		reply(w, http.StatusOK, body)
		return
	}
	reply(w, f.status, map[string]any{"error": map[string]any{"code": f.status, "message": f.message, "errors": []any{map[string]string{"reason": f.reason, "message": f.message}}}})
}

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller has gone
}

func (g *Google) sorted() []GoogleRule {
	return slices.SortedFunc(maps.Values(g.rules), func(a, b GoogleRule) int { return cmp.Compare(a.Name, b.Name) })
}

// Rules returns those in force, by name.
func (g *Google) Rules() []GoogleRule {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.sorted()
}

// Change lets a test change the rules as somebody else would.
func (g *Google) Change(change func(rules map[string]GoogleRule)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change(g.rules)
}

func (g *Google) list(r *http.Request) (any, *failure) {
	from, _ := strconv.Atoi(r.FormValue("pageToken")) // the first page has none
	if from == 0 && !g.late() {
		g.listing = g.sorted()
	}
	size := 500
	if g.faults.Paged {
		size = 2
	}
	rest := g.listing[min(from, len(g.listing)):]
	page := map[string]any{"kind": "compute#firewallList", "items": rest[:min(size, len(rest))]}
	if len(rest) > size {
		page["nextPageToken"] = strconv.Itoa(from + size)
	}
	return page, nil
}

func (g *Google) put(r *http.Request) (any, *failure) {
	rule, err := readRule(r)
	g.countWrite(rule.Disabled)
	if err != nil {
		return nil, &failure{http.StatusBadRequest, "invalid", err.Error()}
	}
	old, exists := g.rules[rule.Name]
	switch inserts := r.Method == http.MethodPost; {
	case inserts && exists:
		return nil, &failure{http.StatusConflict, "alreadyExists", fmt.Sprintf("The resource '%s' already exists", rule.Name)}
	case !inserts && !exists:
		return nil, notFound(rule.Name)
	case !inserts && (old.Network != rule.Network || old.Direction != rule.Direction || len(old.Denied) > 0 != (len(rule.Denied) > 0)):
		return nil, &failure{http.StatusBadRequest, "invalid", "The network, direction and action of a rule cannot be changed"}
	}
	return g.begin(func() *failure {
		if !exists && len(g.rules) >= g.quota {
			return &failure{http.StatusForbidden, "QUOTA_EXCEEDED", fmt.Sprintf("Quota 'FIREWALLS' exceeded. Limit: %d.0 globally.", g.quota)}
		}
		g.rules[rule.Name] = rule
		return nil
	}), nil
}

func (g *Google) remove(r *http.Request) (any, *failure) {
	g.countWrite(false)
	name := r.PathValue("firewall")
	if _, exists := g.rules[name]; !exists {
		return nil, notFound(name)
	}
	return g.begin(func() *failure {
		delete(g.rules, name)
		return nil
	}), nil
}

func notFound(name string) *failure {
	return &failure{http.StatusNotFound, "notFound", fmt.Sprintf("The resource '%s' was not found", name)}
}

func (g *Google) begin(apply func() *failure) any {
	name := fmt.Sprint("operation-", len(g.operations))
	g.operations[name] = &operation{waits: g.faults.Slow, apply: apply}
	return map[string]string{"kind": "compute#operation", "name": name, "status": "PENDING"}
}

func (g *Google) wait(r *http.Request) (any, *failure) {
	name := r.PathValue("operation")
	op, body := g.operations[name], map[string]any{"kind": "compute#operation", "name": name, "status": "RUNNING"}
	if op == nil {
		return nil, notFound(name)
	}
	if op.waits--; op.waits >= 0 {
		return body, nil
	}
	if op.apply != nil {
		op.failed, op.apply, g.stale = op.apply(), nil, g.faults.Late
	}
	if body["status"] = "DONE"; op.failed != nil {
		body["httpErrorStatusCode"] = op.failed.status
		body["error"] = map[string]any{"errors": []any{map[string]string{"code": op.failed.reason, "message": op.failed.message}}}
	}
	return body, nil
}

// GoogleCredentials returns the key file of a made-up service account, whose tokens come from the stand-in at a URL.
func GoogleCredentials(url string) ([]byte, error) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return nil, err
	}
	return json.Marshal(map[string]string{
		"type": "service_account", "project_id": "stand-in", "client_email": "berth@stand-in.invalid", "token_uri": url + "/token", "private_key_id": "1",
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
	})
}
