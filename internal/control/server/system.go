package server

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"strconv"
	"sync"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/web"
	"github.com/berth/berth/internal/version"
)

func (s *Server) systemRoutes() []route {
	metrics := promhttp.HandlerFor(s.cfg.Metrics, promhttp.HandlerOpts{})
	document := sync.OnceValues(s.openAPI)
	return []route{
		{method: http.MethodGet, path: "/healthz", summary: "Tell that the process runs", public: true, contentType: "text/plain",
			handle: func(c *call) error { return c.send("text/plain", []byte("ok\n")) }},
		{method: http.MethodGet, path: "/readyz", summary: "Tell whether the server has the current state and can store changes", public: true, contentType: "text/plain",
			handle: s.ready},
		{method: http.MethodGet, path: "/metrics", summary: "Get Prometheus metrics", roles: observers(), contentType: "text/plain",
			handle: func(c *call) error {
				metrics.ServeHTTP(c.w, c.r)
				return nil
			}},
		{method: http.MethodGet, path: "/openapi.json", summary: "Get this document", roles: andAccess(everyone()), contentType: "application/json",
			handle: func(c *call) error {
				body, err := document()
				if err != nil {
					return err
				}
				return c.send("application/json", body)
			}},
		get(route{path: "/v1/info", summary: "Describe the server and the caller", roles: andAccess(everyone())}, s.info),
		{method: http.MethodGet, path: "/{$}", public: true, handle: serveWeb},
		{method: http.MethodGet, path: "/ui/{file}", public: true, handle: serveWeb},
		s.watchRoute(),
		{method: http.MethodGet, path: "/v1/backup", summary: "Get a backup of all state", longLived: true, contentType: "application/gzip", handle: s.backup},
	}
}

func (c *call) send(contentType string, body []byte) error {
	c.w.Header().Set("Content-Type", contentType)
	c.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	_, _ = io.Copy(c.w, bytes.NewReader(body)) // a caller that has gone needs no reply
	return nil
}

// serveWeb needs no token: the page holds no data, and asks the API for it.
func serveWeb(c *call) error {
	if !web.Serve(c.w, c.r, c.r.PathValue("file")) {
		return api.Errorf(api.CodeNotFound, "the web page has no file %.100q", c.r.PathValue("file"))
	}
	return nil
}

func (s *Server) ready(c *call) error {
	if s.stopping.Err() != nil {
		return api.Errorf(api.CodeUnavailable, "this server is stopping")
	}
	if err := cmp.Or(s.registry.Ready(), s.registry.Writable()); err != nil {
		return err
	}
	if s.cfg.NotReady != nil {
		if err := s.cfg.NotReady(); err != nil {
			return err
		}
	}
	return c.send("text/plain", []byte("ok\n"))
}

func (s *Server) info(c *call) (api.Info, error) {
	info := api.Info{Version: version.String(), Node: s.cfg.Node, XDS: s.cfg.XDS, Token: c.caller.Name, Role: c.caller.Role, ManagedBy: c.caller.ManagedBy}
	info.Expires, info.Person = c.caller.Expires, c.caller.SignIn != ""
	info.Address = s.originOf(c.r).address
	if s.fromCluster(localAddress(c.r)) {
		// The caller is on another host, which may run berth up too.
		if info.XDS, info.Node = s.cfg.Cluster.XDS(), ""; c.caller.Role == api.RoleHost {
			info.Node = c.caller.Nodes[0]
		}
	}
	err := s.registry.Read(c.r.Context(), func(state *ledger.State) { info.Epoch = state.Epoch().ID })
	if why := s.registry.Incomplete(); why != nil {
		info.Incomplete = why.Error()
	}
	return info, err
}

func (s *Server) backup(c *call) error {
	backup, err := s.registry.Backup(c.r.Context())
	if err != nil {
		return err
	}
	var file bytes.Buffer
	if err := backup.Encode(&file); err != nil {
		return err
	}
	s.audit(c, "backup taken", "revision", backup.Origin.Revision)
	return c.send("application/gzip", file.Bytes())
}

// audit logs who did something that bears on who may reach what.
func (s *Server) audit(c *call, what string, args ...any) {
	if !c.dryRun {
		s.log.Info(what, append(args, "by", c.caller.Name, "from", s.originOf(c.r).String())...)
	}
}
