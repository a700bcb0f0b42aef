package server

func (s *Server) discoveryRoutes() []route { return nil }
