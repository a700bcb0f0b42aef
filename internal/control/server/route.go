package server

import (
	"cmp"
	"errors"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// route is one operation of the API.
type route struct {
	method, path, summary string
	// roles may call it, besides admin. The handler narrows that where a role
	// may touch only its own things.
	roles []api.Role
	// public routes need no token.
	public bool
	// longLived routes may stay open. Their context ends at shutdown.
	longLived bool
	// takesLists routes, which are for admins only, take a body with long lists of networks.
	takesLists bool

	query []param

	// The rest is for OpenAPI.
	in, out     reflect.Type
	contentType string // of the reply, if not JSON
	creates     bool   // the reply may be 201

	handle func(*call) error
}

// closes reports whether the route frees something, or changes who may get in.
// Such a request is never queued behind others.
func (rt route) closes() bool {
	adminChange := len(rt.roles) == 0 && rt.method != http.MethodGet
	return rt.method == http.MethodDelete || adminChange || strings.HasSuffix(rt.path, "/drain")
}

// param is a query parameter.
type param struct{ name, description string }

// withDryRun adds the parameter dryRun. A route may have it only if all its writes are the registry's.
func withDryRun(query ...param) []param {
	return append(slices.Clip(query), param{"dryRun", "With true: decide the request and answer as usual, but change nothing."})
}

// checkQuery refuses a parameter that is unknown or repeated. A
// misspelt filter or uid would otherwise widen a listing or a release.
func (rt route) checkQuery(r *http.Request) error {
	if r.URL.RawQuery == "" || !strings.HasPrefix(rt.path, "/v1/") {
		return nil
	}
	given, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return api.Errorf(api.CodeInvalid, "the query cannot be read: %v", err)
	}
	known := make([]string, len(rt.query))
	for i, p := range rt.query {
		known[i] = p.name
	}
	for name, values := range given {
		if !slices.Contains(known, name) {
			return api.Errorf(api.CodeInvalid, "%s %s has no parameter %.40q; it has %v", rt.method, rt.path, name, known)
		} else if len(values) > 1 {
			return api.Errorf(api.CodeInvalid, "parameter %s is given twice", name).At(name)
		}
	}
	return nil
}

// The audiences of routes.
func everyone() []api.Role {
	return []api.Role{api.RoleAdapter, api.RoleWorkload, api.RoleNode, api.RoleReader}
}

// andAccess adds the role that reads only what it needs to make grants.
func andAccess(roles []api.Role) []api.Role { return append(slices.Clip(roles), api.RoleAccess) }

func observers() []api.Role { return []api.Role{api.RoleAdapter, api.RoleReader} }
func adapters() []api.Role  { return []api.Role{api.RoleAdapter} }

// call is one request that has been let in.
type call struct {
	w      http.ResponseWriter
	r      *http.Request
	caller api.Token
	// dryRun is set if the call must change nothing.
	dryRun bool
	// status, if set, replaces 200.
	status int
}

// get makes a route that takes no body and answers with JSON.
func get[Out any](rt route, handle func(*call) (Out, error)) route {
	rt.method, rt.out = cmp.Or(rt.method, http.MethodGet), reflect.TypeFor[Out]()
	rt.handle = func(c *call) error {
		out, err := handle(c)
		if err == nil {
			writeJSON(c.w, cmp.Or(c.status, http.StatusOK), "application/json", &out)
		}
		return err
	}
	return rt
}

// exchange makes a route that takes JSON and answers with JSON.
func exchange[In, Out any](rt route, handle func(*call, In) (Out, error)) route {
	rt.in = reflect.TypeFor[In]()
	limit := int64(api.MaxRequestBytes)
	if rt.in == reflect.TypeFor[api.Report]() || rt.in == reflect.TypeFor[api.Holdings]() {
		limit = api.MaxReportBytes
	} else if rt.takesLists {
		limit = api.MaxListBytes
	} else if rt.public {
		limit = signInBytes
	}
	return get(rt, func(c *call) (out Out, err error) {
		var in In
		if err := readJSON(c, &in, limit); err != nil {
			return out, err
		}
		return handle(c, in)
	})
}

// remove makes a DELETE route, which answers 204.
func remove(rt route, handle func(c *call, name string) error) route {
	rt.method = http.MethodDelete
	rt.handle = func(c *call) error {
		err := api.CheckName("object", c.name())
		if err == nil {
			err = handle(c, c.name())
		}
		if err == nil {
			c.w.WriteHeader(http.StatusNoContent)
		}
		return err
	}
	return rt
}

func (c *call) name() string { return c.r.PathValue("name") }

func (c *call) param(name string) string {
	if c.r.URL.RawQuery == "" {
		return ""
	}
	return c.r.URL.Query().Get(name)
}

// flag reads a query parameter that is true or false.
func (c *call) flag(name string, byDefault bool) (bool, error) {
	if c.r.URL.RawQuery == "" || !c.r.URL.Query().Has(name) {
		return byDefault, nil
	}
	v, err := strconv.ParseBool(cmp.Or(c.param(name), "true"))
	if err != nil {
		return false, api.Errorf(api.CodeInvalid, "%s=%.40s is not true or false", name, c.param(name)).At(name)
	}
	return v, nil
}

// adoptName puts the path's name into a body, which may only repeat it.
func (c *call) adoptName(inBody *string) error {
	if *inBody != "" && *inBody != c.name() {
		return api.Errorf(api.CodeInvalid, "the body names %.253q, but the path names %.253q", *inBody, c.name()).At("name")
	}
	*inBody = c.name()
	return nil
}

func (c *call) createdIf(created bool) {
	if created {
		c.status = http.StatusCreated
	}
}

func notFound(kind, name string) error {
	return api.Errorf(api.CodeNotFound, "there is no %s %.253q; list them with: berth %ss", kind, name, kind)
}

const (
	defaultPage = 1000
	maxPage     = 10000
)

func paging() []param {
	return []param{{"limit", "Items on a page, up to 10000; 1000 by default."}, {"after", "The next value of the page before."}, {"search", "With this text in the name; for claims, also in the service or node; for grants and bans, also in a source."}}
}

func (c *call) limit() (int, error) {
	text := c.param("limit")
	if text == "" {
		return defaultPage, nil
	}
	limit, err := strconv.Atoi(text)
	if err != nil || limit < 1 {
		return 0, api.Errorf(api.CodeInvalid, "limit=%.40s is not a positive number", text).At("limit")
	}
	return min(limit, maxPage), nil
}

// page cuts the asked page out of a whole listing that is in order of name.
// It may reuse the listing's memory.
func page[T any](c *call, items []T, name func(T) string) (api.List[T], error) {
	if search := strings.ToLower(c.param("search")); search != "" {
		items = slices.DeleteFunc(items, func(item T) bool { return !strings.Contains(strings.ToLower(name(item)), search) })
	}
	return cutPage(c, items, name)
}

// cutPage is page for a listing that has been searched already.
func cutPage[T any](c *call, items []T, name func(T) string) (api.List[T], error) {
	limit, err := c.limit()
	if err != nil {
		return api.List[T]{}, err
	}
	start, found := slices.BinarySearchFunc(items, c.param("after"), func(item T, after string) int { return strings.Compare(name(item), after) })
	if found {
		start++
	}
	list := api.List[T]{Items: items[start:]}
	if len(list.Items) > limit {
		list.Items, list.Next = list.Items[:limit], name(list.Items[limit-1])
	}
	return list, nil
}

func writeJSON(w http.ResponseWriter, status int, contentType string, v any) {
	body, err := json.Marshal(v, replyOptions())
	if err != nil {
		status, body = http.StatusInternalServerError, []byte(`{"title":"Internal Server Error","status":500,"detail":"the reply could not be encoded"}`)
	}
	body = append(body, '\n')
	w.Header()["Content-Type"] = []string{contentType}
	w.Header()["Content-Length"] = []string{strconv.Itoa(len(body))}
	w.WriteHeader(status)
	_, _ = w.Write(body) // a caller that has gone needs no reply
}

// refuse answers with an RFC 9457 problem.
func (s *Server) refuse(w http.ResponseWriter, err error) {
	problem, ok := errors.AsType[*api.Error](err)
	if !ok {
		problem = api.Errorf(api.CodeUnavailable, "%v", err)
	}
	s.refusals.WithLabelValues(string(problem.Code)).Inc()
	switch problem.Status {
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", `Bearer realm="berth"`)
	}
	writeJSON(w, problem.Status, "application/problem+json", problem)
}

// noRoute tells a wrong method from a wrong path.
func (s *Server) noRoute(w http.ResponseWriter, r *http.Request) {
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodPut, http.MethodPost, http.MethodDelete} {
		other := *r
		other.Method = method
		if _, pattern := s.mux.Handler(&other); pattern != "/" {
			allowed = append(allowed, method)
		}
	}
	problem := api.Errorf(api.CodeNotFound, "there is no route %.200s; /openapi.json lists them", r.URL.Path)
	if len(allowed) > 0 {
		w.Header().Set("Allow", strings.Join(allowed, ", "))
		problem = api.Errorf(api.CodeInvalid, "%.200s takes %s, not %.20s", r.URL.Path, w.Header().Get("Allow"), r.Method)
		problem.Status, problem.Title = http.StatusMethodNotAllowed, http.StatusText(http.StatusMethodNotAllowed)
	}
	s.refuse(w, problem)
}
